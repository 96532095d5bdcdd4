//! Traffic recorded from real GitLabs (go-vcr YAML in the folder `GITLAB_RECORDINGS`), replayed on the double.

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use testbed::gitlab::Role;
use testbed::prelude::*;

const FOLDER: &str = "GITLAB_RECORDINGS";
const SAME_HEADERS: [&str; 7] =
    ["Content-Type", "X-Page", "X-Per-Page", "X-Next-Page", "X-Prev-Page", "X-Total", "X-Total-Pages"];
/// The double follows GitLab 18 and later, which have this field in every edition.
const SINCE_18: &str = "marked_for_deletion_on";

#[derive(Deserialize)]
struct Recording {
    interactions: Vec<Interaction>,
}

#[derive(Deserialize)]
struct Interaction {
    request: RecordedRequest,
    response: RecordedReply,
}

#[derive(Deserialize)]
struct RecordedRequest {
    method: String,
    url: String,
    #[serde(default)]
    body: String,
}

#[derive(Deserialize)]
struct RecordedReply {
    code: u16,
    body: String,
    headers: BTreeMap<String, Vec<String>>,
}

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::alone(replies_have_the_recorded_shapes).given(FOLDER)]
}

async fn replies_have_the_recorded_shapes(site: Site) -> Result<()> {
    let folder = testbed::repository().join(std::env::var(FOLDER)?);
    let files = std::fs::read_dir(&folder).with_context(|| format!("{FOLDER} is {}", folder.display()))?;
    let files: Vec<PathBuf> = files.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    let mut compared = 0;
    for file in files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "yaml")) {
        compared += replay(&site, file).await.with_context(|| file.display().to_string())?;
    }
    ensure!(compared > 0, "{} holds no recording", folder.display());
    Ok(())
}

/// Gives the number of replies compared.
async fn replay(site: &Site, file: &Path) -> Result<usize> {
    let recording: Recording = serde_saphyr::from_str(&std::fs::read_to_string(file)?)?;
    // Like the recorded instances, it has no registry. Each thing is the first of its kind, so its id is 1.
    let gitlab = super::start(site, "", None).await?;
    gitlab.project("example/example");
    let token = gitlab.api_token("example", Role::Owner, &["api"]);
    let is_17 = file.file_name().is_some_and(|name| name.to_string_lossy().starts_with("17."));
    let mut compared = 0;
    for Interaction { request, response } in recording.interactions {
        let (_, route) = request.url.split_once("/api/v4/").context("a recorded URL is not the API's")?;
        if route == "metadata" {
            continue;
        }
        let route: Vec<_> = route.split('/').map(|part| part.parse::<u64>().map_or(part, |_| "1")).collect();
        let call = site
            .http()
            .request(request.method.parse()?, format!("{}/api/v4/{}", gitlab.url(), route.join("/")));
        let call = call.header("private-token", &token).header("content-type", "application/json");
        let exact = route.contains(&"deploy_tokens");
        compare(call.body(request.body).send().await?, &response, exact, is_17)
            .await
            .with_context(|| format!("{} {}", request.method, request.url))?;
        compared += 1;
    }
    Ok(compared)
}

async fn compare(reply: reqwest::Response, recorded: &RecordedReply, exact: bool, is_17: bool) -> Result<()> {
    ensure!(reply.status() == recorded.code, "the status is {}, not {}", reply.status(), recorded.code);
    let header = |name: &str| reply.headers().get(name).and_then(|value| value.to_str().ok());
    for name in SAME_HEADERS {
        let expected = recorded.headers.get(name).map(|values| values[0].as_str());
        ensure!(header(name) == expected, "{name} is {:?}, not {expected:?}", header(name));
    }
    for name in ["Date", "Link", "X-Gitlab-Meta"] {
        ensure!(header(name).is_some() == recorded.headers.contains_key(name), "only one side has {name}");
    }
    let parse = |body: &str| if body.is_empty() { Ok(Value::Null) } else { serde_json::from_str(body) };
    let mut ours: Value = parse(&reply.text().await?)?;
    if let Some(fields) = ours.as_object_mut().filter(|_| is_17) {
        fields.remove(SINCE_18);
    }
    same_shape(&ours, &parse(&recorded.body)?, exact)
}

/// The double invents no field and no type. With `exact`, it leaves no field out either.
fn same_shape(ours: &Value, real: &Value, exact: bool) -> Result<()> {
    ensure!(discriminant(ours) == discriminant(real), "{ours} is not of the type of {real}");
    match (ours, real) {
        (Value::Object(ours), Value::Object(real)) => {
            ensure!(
                !exact || ours.len() == real.len(),
                "the fields are {:?}",
                ours.keys().collect::<Vec<_>>()
            );
            for (key, value) in ours {
                let real = real.get(key).with_context(|| format!("GitLab has no field {key}"))?;
                same_shape(value, real, exact).with_context(|| format!("field {key}"))?;
            }
        }
        (Value::Array(ours), Value::Array(real)) => {
            ensure!(ours.len() == real.len(), "there are {} items, not {}", ours.len(), real.len());
            ours.iter().zip(real).try_for_each(|(ours, real)| same_shape(ours, real, exact))?;
        }
        (Value::String(ours), Value::String(real)) if real.get(..10).is_some_and(is_date) => {
            let pattern = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "0");
            ensure!(pattern(ours) == pattern(real), "the time {ours} is not written like {real}");
        }
        _ => {}
    }
    Ok(())
}

fn is_date(text: &str) -> bool {
    text.parse::<chrono::NaiveDate>().is_ok()
}
