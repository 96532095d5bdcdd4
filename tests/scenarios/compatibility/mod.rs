//! What was written against the last release keeps working, and what that release stored still opens.

mod steps;
mod surface;
mod upgrade;

use std::path::PathBuf;

use testbed::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    let scenarios = [upgrade::scenarios(), steps::scenarios(), surface::scenarios()].into_iter().flatten();
    scenarios.map(|scenario| scenario.needs([Program::ReleasedRegcred])).collect()
}

/// One version of regcred.
struct Version {
    binary: PathBuf,
    /// The root of its files.
    source: PathBuf,
}

impl Version {
    fn released(site: &Site) -> Self {
        let binary = site.program(Program::ReleasedRegcred);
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
