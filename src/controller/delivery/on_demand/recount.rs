//! Keeps `status.namespaces.eligible` up to date. A namespace that is not in use has no sync to count it.

use std::{sync::Arc, time::Duration};

use tokio::{task::JoinSet, time::Instant};

use crate::{
    cluster::Caches,
    controller::delivery::{scan::selection, spec::DeliverySpec},
    util::pacer::Pacer,
};

/// Changes to namespaces are gathered for this long.
const GATHER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Recount {
    /// At most one.
    pub tasks: JoinSet<Vec<(Arc<DeliverySpec>, usize)>>,
    due: Option<Instant>,
}

impl Recount {
    pub fn request(&mut self, now: Instant) {
        self.due.get_or_insert(now + GATHER);
    }

    /// Starts a count if one is due, and returns when the next is. Each spec says whether it is being scanned.
    pub fn advance<'a>(
        &mut self,
        caches: &Arc<Caches>,
        specs: impl Iterator<Item = (&'a Arc<DeliverySpec>, bool)>,
        now: Instant,
    ) -> Option<Instant> {
        if self.tasks.is_empty() && self.due.take_if(|due| *due <= now).is_some() {
            let (scanning, specs): (Vec<_>, Vec<_>) = specs.partition(|(_, is_scanning)| *is_scanning);
            // A scan may have begun before the change, and would end by reporting the old count.
            if !scanning.is_empty() {
                self.request(now);
            }
            self.tasks
                .spawn(count(caches.clone(), specs.into_iter().map(|(spec, _)| spec.clone()).collect()));
        }
        self.due.filter(|_| self.tasks.is_empty())
    }
}

async fn count(caches: Arc<Caches>, specs: Vec<Arc<DeliverySpec>>) -> Vec<(Arc<DeliverySpec>, usize)> {
    let (mut counts, mut pacer) = (Vec::new(), Pacer::start());
    for spec in specs {
        pacer.tick().await;
        let eligible = selection(&caches, &spec).await.reached.len();
        counts.push((spec, eligible));
    }
    counts
}
