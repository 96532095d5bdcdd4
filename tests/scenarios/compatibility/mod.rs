//! What was written against the last release keeps working, and what that release stored still opens.

mod marks;
mod steps;
mod surface;
mod upgrade;

use std::path::PathBuf;

use testbed::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    let scenarios = [upgrade::scenarios(), steps::scenarios(), surface::scenarios()].into_iter().flatten();
    scenarios.map(|scenario| scenario.needs([Program::ReleasedRegcred])).chain(marks::scenarios()).collect()
}

/// One version of regcred.
pub struct Version {
    binary: PathBuf,
    /// The root of its files.
    source: PathBuf,
}

impl Version {
    fn released(site: &Site) -> Self {
        Self::of(site, Program::ReleasedRegcred)
    }

    fn of(site: &Site, release: Program) -> Self {
        let binary = site.program(release);
        Self { source: binary.with_file_name(""), binary }
    }

    fn today() -> Self {
        Self { binary: testbed::regcred_binary(), source: testbed::repository() }
    }

    async fn crds(&self) -> Result<String> {
        Cmd::new(&self.binary).arg("crds").run().await
    }

    async fn start(&self, w: &World) -> Result<Operator> {
        let operator = w.operator().binary(&self.binary).start().await?;
        operator.leading().await?;
        Ok(operator)
    }
}
