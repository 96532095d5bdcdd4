//! Divides a short budget evenly among tenants, and tells each by how much it has to slow down. Pure.

use std::{collections::HashMap, sync::Arc};

/// Plans leave this much of the usable budget open, for queues to drain.
const PLANNED: f64 = 0.99;
/// Path checks are served first, but leave the rest of this for rotations.
const MOST_FOR_PATH_CHECKS: f64 = 0.75;

/// The calls an hour that a source would make if the budget had no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Demand {
    /// Mints, revocations, sweeps and look-ups.
    pub rotation: f64,
    /// The look-ups that notice when a project leaves its grant.
    pub path_checks: f64,
}

/// The factors by which the intervals of the two kinds of [`Demand`] are stretched. Each is at least 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slowdown {
    pub rotation: f64,
    pub path_checks: f64,
}

impl Slowdown {
    pub const NONE: Self = Self { rotation: 1.0, path_checks: 1.0 };
}

#[derive(Default)]
pub struct Shares {
    /// The sum over each tenant's sources.
    demands: HashMap<Arc<str>, Demand>,
    /// The most that any one tenant gets. `None` while the budget is not known.
    largest: Option<Demand>,
}

impl Shares {
    /// Takes in that the demand of one of the tenant's sources has changed.
    pub fn replace(&mut self, tenant: &Arc<str>, old: Demand, new: Demand) {
        let sum = self.demands.entry(tenant.clone()).or_default();
        sum.rotation += new.rotation - old.rotation;
        sum.path_checks += new.path_checks - old.path_checks;
        // What is left after the tenant's last source is a rounding error.
        if sum.rotation + sum.path_checks < 1e-6 {
            self.demands.remove(tenant);
        }
    }

    pub fn divide(&mut self, usable_per_hour: Option<f64>) {
        self.largest = usable_per_hour.map(|usable| {
            let (planned, all) = (usable * PLANNED, || self.demands.values());
            let for_checks = all().map(|it| it.path_checks).sum::<f64>().min(planned * MOST_FOR_PATH_CHECKS);
            Demand {
                path_checks: largest_share(all().map(|it| it.path_checks), planned * MOST_FOR_PATH_CHECKS),
                rotation: largest_share(all().map(|it| it.rotation), planned - for_checks),
            }
        });
    }

    pub fn slowdown(&self, tenant: &str) -> Slowdown {
        let Some((demand, share)) = self.demands.get(tenant).zip(self.largest) else { return Slowdown::NONE };
        // Steps of a tenth keep status from changing with every small change of the budget.
        let factor = |demand: f64, share: f64| (demand / share * 10.0).ceil().max(10.0) / 10.0;
        Slowdown {
            rotation: factor(demand.rotation, share.rotation),
            path_checks: factor(demand.path_checks, share.path_checks),
        }
    }
}

/// Max-min fairness: whoever asks for less than an even share gets it all, and the others divide the rest.
fn largest_share(demands: impl Iterator<Item = f64>, mut left: f64) -> f64 {
    let mut demands: Vec<f64> = demands.collect();
    demands.sort_by(f64::total_cmp);
    for (served, demand) in demands.iter().enumerate() {
        let even = left / (demands.len() - served) as f64;
        if *demand > even {
            return even;
        }
        left -= demand;
    }
    f64::INFINITY
}
