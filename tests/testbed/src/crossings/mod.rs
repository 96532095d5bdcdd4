//! Random combinations of features, put through edits and faults. The `crossings` scenario and the soak play them.
//!
//! The invariants judge what happens on the way. A crossing itself checks only that all is well once every fault
//! is mended, and that a deletion leaves what it should.

mod plan;
mod resource;
mod steps;

use std::io::Write;

use anyhow::{Context, Result};
use plan::Plan;
use resource::Crossing;
use tokio::sync::{RwLock, RwLockWriteGuard};

use crate::process::append;
use crate::{World, secs, within};

/// A world with running operators, in which several crossings can be played at once.
pub struct Stage {
    w: World,
    /// Written by whoever strikes the operators or the whole cluster, and read by what cannot bear that.
    calm: RwLock<()>,
}

impl Stage {
    pub fn new(w: &World) -> Self {
        Self { w: w.clone(), calm: RwLock::default() }
    }

    /// What the names of all crossings' namespaces match.
    pub fn namespaces(&self) -> String {
        self.w.name("x*")
    }

    /// Whether a project is a crossing's, where `Retain` and lost state may leave tokens.
    pub fn has_project(&self, path: &str) -> bool {
        path.contains("/crossings/")
    }

    /// Keeps the crossings from changing the leader, and from what a fault would spoil for good.
    pub async fn take_over(&self) -> RwLockWriteGuard<'_, ()> {
        self.calm.write().await
    }

    /// Plays the plan of that seed. A stage can play each seed once.
    pub async fn play(&self, seed: u64) -> Result<()> {
        let plan = Plan::draw(seed);
        let story = async {
            self.note(seed, &plan.combination)?;
            let mut crossing = Crossing::start(self, seed, plan.combination.clone()).await?;
            for (step, pause) in &plan.steps {
                self.note(seed, step)?;
                crossing.take(*step).await.with_context(|| format!("at {step:?}"))?;
                tokio::time::sleep(*pause).await;
            }
            self.note(seed, &"mending")?;
            crossing.recovers().await?;
            self.note(seed, &"deleting")?;
            crossing.ends().await
        };
        story.await.with_context(|| format!("in the crossing x{seed}, {plan:?}"))
    }

    fn note(&self, seed: u64, news: &impl std::fmt::Debug) -> Result<()> {
        let line = format!("{} x{seed} {news:?}\n", chrono::Utc::now());
        Ok(append(&self.w.dir().join("crossings.log"))?.write_all(line.as_bytes())?)
    }
}

/// Outlasts any of the soak's faults, a restart of the API server included.
async fn patiently<T>(what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    within(secs(150), what, check).await
}
