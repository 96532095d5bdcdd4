//! Runs the shell blocks of a page of the manual against the testbed.

use std::path::PathBuf;

use testbed::prelude::*;

pub struct Page {
    text: String,
    steps_done: usize,
    /// Where the commands run. It has the API token as `token.txt`.
    pub folder: PathBuf,
}

impl Page {
    pub fn open(w: &World, name: &str, api_token: &str, programs: &[Program]) -> Result<Self> {
        let text = std::fs::read_to_string(testbed::repository().join("docs").join(name))?;
        let folder = w.state_dir("shell")?;
        std::fs::write(folder.join("token.txt"), format!("{api_token}\n"))?;
        for program in programs.iter().map(|program| w.program(*program)) {
            std::os::unix::fs::symlink(&program, folder.join(program.file_name().context("no name")?))?;
        }
        std::os::unix::fs::symlink(testbed::regcred_binary(), folder.join("regcred"))?;
        Ok(Self { text, steps_done: 0, folder }.with("https://gitlab.com", w.gitlab().url()))
    }

    /// Puts something of the testbed's in the place of the page's example.
    pub fn with(mut self, example: &str, local: &str) -> Self {
        self.text = self.text.replace(example, local);
        self
    }

    pub fn blocks(&self, language: &str) -> Vec<&str> {
        let blocks = self.text.split("```").skip(1).step_by(2);
        blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
    }

    pub fn shell(&self, w: &World, block: &str) -> Cmd {
        let shell = Cmd::new("sh").args(["-ec", block]).current_dir(&self.folder);
        let shell = shell.env("PATH", format!("{}:/usr/bin:/bin", self.folder.display()));
        let shell = shell.env("KUBECONFIG", w.kubeconfig()).env("KUBECACHEDIR", self.folder.join("cache"));
        shell.env("SSL_CERT_FILE", w.ca_file())
    }

    /// Runs the next block, which must end with that exit code.
    pub async fn next(&mut self, w: &World, code: i32) -> Result<String> {
        self.steps_done += 1;
        let block = *self.blocks("sh").get(self.steps_done - 1).context("the page has fewer steps")?;
        let output = self.shell(w, block).output().await?;
        let said = format!("{}{}", output.stdout, output.stderr);
        ensure!(output.code == code, "exit code {}:\n{block}{said}", output.code);
        Ok(said)
    }

    pub fn is_done(&self) -> bool {
        self.steps_done == self.blocks("sh").len()
    }
}
