//! Revoking from the caller's machine, for a leak while the operator is down.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal},
};

use anyhow::{Context, bail};
use futures::{StreamExt, stream};

use crate::{
    api::{Failure, SourceId, SourceSpec},
    cli::common::{
        access::{self, AccessArgs, LiveInputs},
        connection::Connection,
        error,
        output::{self, count},
        progress::Progress,
        repeats::{Remark, condense},
        resource::Resource,
        values,
    },
    cluster::id::default_id,
    registry::RegistryKey,
    source::{self, OpenRequest, Opened, SourceKind},
};

const AT_ONCE: usize = 4;
const PRICE: &str = "That deletes the current tokens too, so pulls fail until the operator is back";

#[derive(clap::Args)]
pub struct LocalArgs {
    /// If the operator is down, delete all tokens from this machine. Pulls then fail until it is back
    #[arg(long, requires = "revoke", help_heading = access::HEADING)]
    pub from_here: bool,
    /// The operator's --cluster-id, if it was given one [default: the UID of kube-system]
    #[arg(long, value_name = "ID", value_parser = values::cluster_id, help_heading = access::HEADING)]
    cluster_id: Option<String>,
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

    pub async fn cluster_id(&self, connection: &Connection) -> anyhow::Result<String> {
        match &self.cluster_id {
            Some(id) => Ok(id.clone()),
            None => default_id(&connection.client)
                .await
                .context("cannot read the cluster's id; give --cluster-id"),
        }
    }

    /// Returns the resources whose tokens may still work.
    pub async fn revoke<'a>(
        &self,
        connection: &Connection,
        operator_namespace: &str,
        resources: &'a [Resource],
        only: Option<&str>,
    ) -> anyhow::Result<Vec<&'a Resource>> {
        let net = &self.access.net()?;
        let cluster = &self.cluster_id(connection).await?;
        let progress = Progress::start("Revoking");
        let sources = resources.iter().flat_map(|resource| {
            let chosen =
                resource.source_specs().into_iter().filter(|spec| only.is_none() || spec.name == only);
            chosen.map(move |spec| (resource, spec))
        });
        let results = stream::iter(sources).map(async |(resource, spec)| {
            let id = SourceId::new(&resource.key(), spec.name);
            progress.set(format!("Revoking the tokens of {id}"));
            let inputs = LiveInputs { connection, namespace: resource.namespace(), operator_namespace, net };
            (revoke_source(resource, &spec, &id, cluster, inputs).await, id)
        });
        let results: Vec<_> = results.buffered(AT_ONCE).collect().await;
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

/// Returns the kind of result, and the result in words. Tokens are found by their name, which needs no state.
async fn revoke_source(
    resource: &Resource,
    spec: &SourceSpec<'_>,
    id: &SourceId,
    cluster: &str,
    mut inputs: LiveInputs<'_>,
) -> anyhow::Result<(&'static str, String)> {
    let source = source::of(spec).context("its spec cannot be read")?;
    let own = resource.status.sources.iter().find(|it| Some(&*it.name) == spec.name);
    let expires_at = own.map_or(resource.status.expires_at, |own| own.expires_at);
    if source.kind() != SourceKind::Revocable {
        let note = source::cannot_revoke(source, expires_at).unwrap_or_default();
        return Ok((source.how_to_revoke(), format!("{id}: {note}")));
    }
    let registries: Vec<_> = spec.registries.iter().filter_map(|key| RegistryKey::parse(key).ok()).collect();
    let request = OpenRequest { ignores_grants: true, ..OpenRequest::new(cluster, id, spec, &registries) };
    let Opened::Provider(provider) = source.open(request, &mut inputs).await? else {
        bail!("it mints no tokens")
    };
    let location = provider.resolve(None).await?.location;
    let (revoker, location) = provider.revoker().zip(location).context("its tokens cannot be listed")?;
    let (name, mut revoked) = (location.token_name(id), 0);
    let listing = revoker.list(&location, Some(&name)).await.map_err(|error| error.failure)?;
    for token in listing.named(&name) {
        revoker.revoke(&location, &token.id).await.map_err(|error| error.failure)?;
        revoked += 1;
    }
    if revoked == 0 && expires_at > Some(inputs.connection.now().await?) {
        bail!(
            "{location} has none named \"{name}\". Unless they were revoked already, give the operator's --cluster-id"
        );
    }
    Ok(("revoked", format!("Revoked {} of {id} in {location}.", count(revoked, "token"))))
}
