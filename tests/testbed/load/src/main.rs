//! Sends requests for `cargo xtask bench`: a job comes in on stdin, and its timings go out on stdout.
//!
//! It is a program of its own because xtask is not optimised, and a slow baseline would flatter regcred.

use std::ops::Range;
use std::pin::pin;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Job {
    /// Takes the steps in order, once for each number.
    Write { numbers: Range<usize>, steps: Vec<Step>, in_flight: usize },
    /// Makes namespaces one by one, and times how long each goes without the Secret.
    Arrive { numbers: Range<usize>, create: Step, namespace: String, secret: String, pause: Duration },
}

/// A request in which `{n}` stands for a number.
#[derive(Deserialize)]
struct Step {
    method: String,
    path: String,
    body: String,
}

fn numbered(template: &str, number: usize) -> String {
    template.replace("{n}", &number.to_string())
}

impl Step {
    async fn take(&self, client: &Client, number: usize) -> Result<()> {
        let path = numbered(&self.path, number);
        let format = if self.method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request =
            http::Request::builder().method(&*self.method).uri(&path).header("content-type", format);
        let request = request.body(numbered(&self.body, number).into_bytes())?;
        client.request_text(request).await.with_context(|| format!("{} {path}", self.method))?;
        Ok(())
    }
}

async fn write(client: &Client, numbers: Range<usize>, steps: &[Step], in_flight: usize) -> Result<Value> {
    let started = Instant::now();
    let take_all = |number| async move {
        for step in steps {
            step.take(client, number).await?;
        }
        anyhow::Ok(())
    };
    stream::iter(numbers).map(Ok).try_for_each_concurrent(in_flight, take_all).await?;
    Ok(json!(started.elapsed().as_secs_f64()))
}

async fn arrive(secrets: Api<Secret>, name: &str, create: impl Future<Output = Result<()>>) -> Result<Value> {
    // The watch is open before the namespace exists, and hears of nothing else.
    let only = format!("metadata.name={name}");
    let now = secrets.list(&ListParams::default().fields(&only)).await?.metadata.resource_version;
    let (params, now) = (WatchParams::default().fields(&only).timeout(60), now.unwrap_or_default());
    let mut events = pin!(secrets.watch(&params, &now).await?);
    let served = async {
        while let Some(event) = events.try_next().await? {
            if matches!(event, WatchEvent::Added(_)) {
                return Ok(Instant::now());
            }
        }
        anyhow::bail!("a new namespace had no Secret after a minute")
    };
    let asked = Instant::now();
    let (created, served) = tokio::try_join!(async { create.await.map(|()| Instant::now()) }, served)?;
    Ok(json!({"since_request": served - asked, "since_reply": served - created, "at": SystemTime::now()}))
}

async fn run(job: Job) -> Result<Value> {
    let client = Client::try_default().await?;
    match job {
        Job::Write { numbers, steps, in_flight } => write(&client, numbers, &steps, in_flight).await,
        Job::Arrive { numbers, create, namespace, secret, pause } => {
            let mut arrivals = Vec::new();
            for number in numbers {
                let secrets = Api::namespaced(client.clone(), &numbered(&namespace, number));
                arrivals.push(arrive(secrets, &secret, create.take(&client, number)).await?);
                tokio::time::sleep(pause).await;
            }
            Ok(arrivals.into())
        }
    }
}

fn main() -> Result<()> {
    let job = serde_json::from_str(&std::io::read_to_string(std::io::stdin())?)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    println!("{}", runtime.block_on(run(job))?);
    Ok(())
}
