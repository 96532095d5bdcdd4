//! How a person ends the tokens that `--revoke` has not. Other teams' tokens are in the same list at the provider,
//! so the advice gives the full name or none. Pure.

use crate::{
    api::{SourceId, SourceSpec},
    cli::common::{AnyResource, Remark},
    source::{self, SourceKind},
};

/// For each source of `resource` that mints, or `only` that one. `cluster` is absent if its id cannot be read.
pub fn advice(resource: &AnyResource, only: Option<&str>, cluster: Option<&str>) -> Vec<Remark> {
    let of_source = |spec: SourceSpec| {
        let source = source::of(&spec).filter(|source| source.kind() != SourceKind::Copied)?;
        let (id, cure) = (SourceId::new(&resource.key(), spec.name), source.how_to_revoke());
        let name = cluster.and_then(|cluster| source.token_name(cluster, &id));
        let what_to_do = match &name {
            Some(name) => format!("Their name is \"{name}\". {cure}"),
            None if source.kind() == SourceKind::Expiring => cure.to_owned(),
            None => "Their name holds the cluster's id, which you cannot read. Give --cluster-id to be told it, or \
                     look in the resource's status.problems."
                .to_owned(),
        };
        let text = format!("older tokens of {id} may still work. {what_to_do}");
        Some(Remark { kind: cure.to_owned(), subject: name.unwrap_or_else(|| id.to_string()), text })
    };
    resource.source_specs(only).into_iter().filter_map(of_source).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cli::common::readiness::tests::resource;

    #[test]
    fn nobody_is_told_to_delete_by_less_than_the_full_name() {
        let told = |cluster| advice(&resource(json!({})), None, cluster).remove(0).text;
        assert!(told(Some("prod")).contains("Their name is \"regcred:prod:shop/gitlab\". To be sure"));
        assert!(told(None).contains("--cluster-id") && !told(None).contains("Deploy tokens"));
    }
}
