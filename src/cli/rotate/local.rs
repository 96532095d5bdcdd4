//! Revoking from the caller's machine, for a leak while the operator is down.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal},
};

use anyhow::{Context, ensure};
use chrono::{DateTime, Utc};
use futures::{StreamExt, stream};

use super::choice::ChoiceArgs;
use crate::{
    api::{Failure, SourceId, SourceSpec},
    cli::common::{
        AccessArgs, AnyResource, Connection, Origins, REVOCATIONS_AT_ONCE, Remark, Spinner, access,
        cluster_id, condense, count, error, output, revoke_by_name, values,
    },
    source,
};

const PRICE: &str = "That deletes the current tokens too, so pulls fail until the operator is back";

#[derive(clap::Args)]
pub struct LocalArgs {
    /// If the operator is down, delete all tokens from this machine. Pulls then fail until it is back
    #[arg(long, requires = "revoke", help_heading = access::HEADING)]
    pub from_here: bool,
    /// The operator's --cluster-id, if it was given one [default: the UID of kube-system]
    #[arg(long, value_name = "ID", value_parser = values::cluster_id, help_heading = access::HEADING)]
    pub cluster_id: Option<String>,
    #[command(flatten)]
    access: AccessArgs,
}

impl LocalArgs {
    /// Offers it, unless the flag has settled that.
    pub fn is_wanted(&self) -> anyhow::Result<bool> {
        if self.from_here {
            return Ok(true);
        } else if !io::stdin().is_terminal() {
            output::note(format!("To revoke from this machine, run this again with --from-here. {PRICE}."));
            return Ok(false);
        }
        output::confirm(&format!("Revoke from this machine? {PRICE}."))
    }

    /// Returns the resources whose tokens may still work.
    pub async fn revoke<'a>(
        &self,
        connection: &Connection,
        operator_namespace: &str,
        resources: &'a [AnyResource],
        choice: &'a ChoiceArgs,
    ) -> anyhow::Result<Vec<&'a AnyResource>> {
        let origins = &Origins::for_clean_up(connection, operator_namespace, self.access.net()?);
        let (cluster, now) =
            (&cluster_id(connection, self.cluster_id.as_deref()).await?, connection.now().await?);
        let progress = Spinner::start("Revoking");
        let sources = resources
            .iter()
            .flat_map(|it| it.source_specs(choice.source(it)).into_iter().map(move |spec| (it, spec)));
        let results = stream::iter(sources).map(async |(resource, spec)| {
            let id = SourceId::new(&resource.key(), spec.name);
            progress.set(format!("Revoking the tokens of {id}"));
            (revoke_source(origins, cluster, resource, &spec, now).await, id)
        });
        let results: Vec<_> = results.buffered(REVOCATIONS_AT_ONCE).collect().await;
        drop(progress);

        let (mut done, mut failed, mut unrevoked) = (Vec::new(), Vec::new(), BTreeSet::new());
        for (result, id) in results {
            let subject = id.to_string();
            unrevoked.extend(result.is_err().then(|| id.resource.clone()));
            match result {
                Ok((kind, text)) => done.push(Remark { kind: kind.to_owned(), subject, text }),
                Err(why) => failed.push(Remark {
                    kind: why.downcast_ref().map(|it: &Failure| it.reason.to_string()).unwrap_or_default(),
                    text: format!("cannot revoke the tokens of {id}: {}", error::describe(&why)),
                    subject,
                }),
            }
        }
        condense(done).iter().try_for_each(output::say)?;
        condense(failed).iter().for_each(output::error);
        output::say(
            "The request stands, so the operator mints new tokens as soon as it runs, unless the resource is suspended.",
        )?;
        Ok(resources.iter().filter(|resource| unrevoked.contains(&resource.key())).collect())
    }
}

/// Returns the kind of result, and the result in words.
async fn revoke_source(
    origins: &Origins,
    cluster: &str,
    resource: &AnyResource,
    spec: &SourceSpec<'_>,
    now: DateTime<Utc>,
) -> anyhow::Result<(&'static str, String)> {
    let (id, expires_at) = (&SourceId::new(&resource.key(), spec.name), resource.expiry(spec.name));
    let source = source::of(spec).context("its spec cannot be read")?;
    if let Some(note) = source::cannot_revoke(source, expires_at) {
        return Ok((source.how_to_revoke(), format!("{id}: {note}")));
    }
    let provider = origins.provider(cluster, id, spec).await?;
    let location = provider.resolve(None).await?.location;
    let (revoker, location) = provider.revoker().zip(location).context("its tokens cannot be listed")?;
    let revoked =
        revoke_by_name(&*revoker, &location, id, &BTreeSet::new()).await.map_err(|it| it.failure)?;
    ensure!(
        revoked > 0 || expires_at <= Some(now),
        "{location} has none named \"{}\". Unless they were revoked already, give the operator's --cluster-id",
        location.token_name(id)
    );
    Ok(("revoked", format!("Revoked {} of {id} in {location}.", count(revoked, "token"))))
}
