//! The chart's `rights.secretNames`: the boundary itself, and other themes' scenarios once more within it.

mod boundary;

use testbed::prelude::*;

use crate::{delivery, faults, pods};

const THEMES: [&str; 13] = [
    "delivery::adoption::",
    "delivery::clashes::",
    "delivery::namespaces::",
    "delivery::retention::",
    "delivery::secrets::",
    "delivery::service_accounts::",
    "pods::on_demand::",
    "faults::api_server::",
    "faults::crashes::",
    "faults::gitlab_outages::",
    "faults::leadership::",
    "faults::state::",
    "faults::watches::",
];

/// These run every time, and the rest with `--full`.
const EVERYDAY: [&str; 5] = [
    "a_deleted_or_edited_copy_is_repaired_without_a_mint",
    "a_foreign_secret_is_never_changed_or_deleted",
    "a_namespace_is_served_while_it_matches",
    "keeps_other_entries_and_gives_the_secret_back_byte_for_byte",
    "only_a_pod_that_needs_the_secret_brings_it",
];

/// This one runs the operator under a ServiceAccount of its own making.
const LEFT_OUT: &str = "the_operators_own_token_is_replaced";

/// The names of the resources and Secrets that a scenario has besides `app` and `pull`.
fn more_names(scenario: &str) -> &'static [&'static str] {
    match scenario.rsplit("::").next().unwrap_or_default() {
        "after_a_rename_the_old_secret_stays_fresh_while_a_pod_names_it"
        | "a_service_account_never_names_a_missing_secret" => &["renamed"],
        "a_copy_is_a_marked_docker_config_that_inherits_nothing"
        | "selecting_the_resources_own_namespace_causes_no_loop" => &["shop"],
        "a_retained_login_stays_until_its_source_works_again" => &["shop", "vendor"],
        "two_resources_share_an_account" => &["a-second"],
        "of_two_resources_with_one_secret_name_the_incumbent_wins" => &["zebra"],
        "a_hand_made_copy_of_the_same_credential_is_given_back_too" => &["original", "vendor"],
        "holds_against_a_job_that_rewrites_the_secret" => &["apply", "replace", "recreate"],
        "keeps_other_entries_and_gives_the_secret_back_byte_for_byte" => {
            &["deleted", "disowned", "deselected", "renamed", "another"]
        }
        "some_secrets_are_never_adopted" => {
            &["feeds", "feeds-rival", "taken", "controlled", "wrong-type", "frozen"]
        }
        "a_pruned_resource_takes_its_secrets_back" => &["own", "shared"],
        "a_secret_is_taken_back_or_spared_where_no_new_copy_would_go" => {
            &["aks", "plain", "ci", "runner", "none"]
        }
        "a_glob_gives_a_runners_or_platforms_namespace_no_new_copy"
        | "a_new_leader_renews_a_copy_beside_a_runner_that_missed_a_rotation" => &["runner", "none"],
        "an_issuers_or_runners_api_token_is_never_replaced" => &["runner", "runner-token"],
        _ if scenario.starts_with("faults::gitlab_outages") => &["other"],
        _ => &[],
    }
}

pub fn scenarios() -> Vec<Scenario> {
    let all = [delivery::scenarios(), pods::scenarios(), faults::scenarios()].into_iter().flatten();
    let chosen = all.filter(|it| {
        THEMES.iter().any(|theme| it.name().starts_with(theme)) && !it.name().ends_with(LEFT_OUT)
    });
    let narrowed = chosen.map(|scenario| {
        let function = scenario.name().rsplit("::").next().unwrap_or_default();
        let (is_everyday, more) = (EVERYDAY.contains(&function), more_names(scenario.name()));
        let scenario = scenario.under_narrow_rights(move |w| {
            // A resource outside the operator's namespace may read its API token only if that Secret is listed too.
            let spellings = more.iter().flat_map(|name| [name.to_string(), w.name(name)]);
            let with_tokens = spellings.flat_map(|name| [format!("{name}-api"), name]);
            with_tokens.chain([w.name("app"), w.name("pull"), "pull".into()]).collect()
        });
        if is_everyday { scenario } else { scenario.full_only() }
    });
    boundary::scenarios().into_iter().chain(narrowed).collect()
}
