//! A spec, checked for what the API server cannot see and with its defaults filled in. Pure.

use chrono::TimeDelta;

use crate::{
    api::{
        Failure, GoDuration, Reason, SourceSpec,
        credential::{Rotation, Verify},
        human_duration,
    },
    net::Slowdown,
    registry::{Image, RegistryKey},
    rotation::RotationSchedule,
    source::{self, CredentialSource, DefaultRotation, SourceKind},
    util::text::clean,
};

pub const DEFAULT_SCHEDULE: RotationSchedule = RotationSchedule {
    lifetime: DefaultRotation::SHORT.lifetime,
    interval: Some(DefaultRotation::SHORT.interval),
    overlap: TimeDelta::minutes(5),
    shortest_life: TimeDelta::seconds(10),
    slowdown: Slowdown::NONE,
};
const SHORTEST_TENANT_INTERVAL: TimeDelta = TimeDelta::minutes(1);
/// The record of a source's live tokens has to fit in one Secret.
const MOST_OVERLAPPING_TOKENS: i32 = 500;

pub struct Settings<'a> {
    pub source: &'a dyn CredentialSource,
    pub registries: Vec<RegistryKey>,
    pub images: Vec<Image>,
    pub schedule: RotationSchedule,
}

fn invalid(message: String) -> Failure {
    Failure::new(Reason::InvalidSpec, message)
}

impl<'a> Settings<'a> {
    pub fn new(spec: &SourceSpec<'a>, verify: &Verify, is_tenant: bool) -> Result<Self, Failure> {
        let source = source_of(spec)?;
        let field = format!("{}registries", field_prefix(spec));
        Ok(Self {
            source,
            registries: parse_all(&field, spec.registries, RegistryKey::spellings)?.concat(),
            images: parse_all("spec.verify.images", &verify.images, |text| Image::parse(text.trim()))?,
            schedule: Self::schedule(spec, is_tenant, None)?,
        })
    }

    /// The schedule of a source whose issuer grants the `longest` lifetime. That lowers the default, and
    /// never a lifetime that the spec asks for.
    pub fn schedule(
        spec: &SourceSpec,
        is_tenant: bool,
        longest: Option<TimeDelta>,
    ) -> Result<RotationSchedule, Failure> {
        let source = source_of(spec)?;
        let mut defaults = source.default_rotation();
        defaults.lifetime = longest.map_or(defaults.lifetime, |longest| longest.min(defaults.lifetime));
        schedule(&spec.rotation, source.kind(), defaults, is_tenant)
            .map_err(|fault| invalid(format!("{}rotation.{fault}", field_prefix(spec))))
    }
}

fn source_of<'a>(spec: &SourceSpec<'a>) -> Result<&'a dyn CredentialSource, Failure> {
    source::of(spec).ok_or_else(|| invalid("Set exactly one kind of source.".into()))
}

/// A message about an item of `spec.sources` is shown with that item's name.
fn field_prefix(spec: &SourceSpec) -> &'static str {
    if spec.name.is_some() { "" } else { "spec." }
}

fn parse_all<T, E: std::fmt::Display>(
    field: &str,
    texts: &[String],
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, Failure> {
    let parse_one = |(index, text): (usize, &String)| {
        // What stands before an @ may be a password.
        let shown = if text.contains('@') { String::new() } else { format!(" ({})", clean(text, 80)) };
        parse(text).map_err(|error| invalid(format!("{field}[{index}]{shown} is unusable: {error}.")))
    };
    texts.iter().enumerate().map(parse_one).collect()
}

/// For a source that was removed before this leader saw its own settings: the overlap is the resource's.
pub fn schedule_of_removed(rotation: &Rotation) -> RotationSchedule {
    let overlap = rotation.overlap.as_ref().and_then(GoDuration::parse).filter(|it| it.num_days() <= 365);
    RotationSchedule { overlap: overlap.unwrap_or(DEFAULT_SCHEDULE.overlap), ..DEFAULT_SCHEDULE }
}

/// An error starts with the name of the field at fault.
fn schedule(
    rotation: &Rotation,
    kind: SourceKind,
    defaults: DefaultRotation,
    is_tenant: bool,
) -> Result<RotationSchedule, String> {
    let read = |field: &str, value: &Option<GoDuration>| {
        let parse = |text: &GoDuration| text.parse().filter(|duration| duration.num_days() <= 365);
        let unreadable = || format!("{field} must be a duration such as 15m or 24h, of at most 8760h.");
        value.as_ref().map(|text| parse(text).ok_or_else(unreadable)).transpose()
    };
    let overlap = read("overlap", &rotation.overlap)?.unwrap_or(DEFAULT_SCHEDULE.overlap);
    let interval = read("interval", &rotation.interval)?;
    // Where the overlap alone would keep too many tokens alive, the default lifetime ends them.
    let longest_overlap = interval.unwrap_or(defaults.interval) * MOST_OVERLAPPING_TOKENS;
    let default_lifetime =
        if overlap > longest_overlap { defaults.lifetime.min(longest_overlap) } else { defaults.lifetime };
    let lifetime = read("lifetime", &rotation.lifetime)?.unwrap_or(default_lifetime);
    // An expiring source decides how long a token lives, and the interval follows from that.
    let asks_for_lifetime = kind != SourceKind::Expiring;
    let default_interval = asks_for_lifetime.then(|| defaults.interval.min(lifetime * 2 / 3));
    let interval = interval.or(default_interval);
    let shortest_life = if is_tenant { SHORTEST_TENANT_INTERVAL } else { DEFAULT_SCHEDULE.shortest_life };
    let schedule = RotationSchedule { lifetime, interval, overlap, shortest_life, ..DEFAULT_SCHEDULE };
    let Some(interval) = interval else { return Ok(schedule) };

    let every = human_duration(interval);
    let fault = if lifetime < DEFAULT_SCHEDULE.shortest_life || interval < TimeDelta::seconds(1) {
        "lifetime must be at least 10s, and interval at least 1s.".to_owned()
    } else if asks_for_lifetime && interval * 5 > lifetime * 4 {
        format!("interval ({every}) must be at most 80% of lifetime. Shorten it, or raise lifetime.")
    } else if is_tenant && interval < SHORTEST_TENANT_INTERVAL {
        format!(
            "interval is {every}, but must be at least 1m outside the operator's namespace. Raise it; \
             if it is not set, raise lifetime to 90s or more."
        )
    } else if overlap.min(lifetime) > interval * MOST_OVERLAPPING_TOKENS {
        format!(
            "overlap would keep over {MOST_OVERLAPPING_TOKENS} tokens alive at once. Shorten it, or raise interval."
        )
    } else {
        return Ok(schedule);
    };
    Err(fault)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::credential::RegistryCredentialSpec;

    fn read(rotation: Value, kind: SourceKind, is_tenant: bool) -> Option<RotationSchedule> {
        schedule(&serde_json::from_value(rotation).unwrap(), kind, DefaultRotation::SHORT, is_tenant).ok()
    }

    /// The lifetime, interval and overlap of a GitLab source whose issuer grants `longest` seconds.
    fn within(longest: Option<i64>, rotation: Value, is_tenant: bool) -> Option<[i64; 3]> {
        let spec = json!({"source": {"gitlab": {"issuer": "company", "project": 1}}, "rotation": rotation});
        let spec: RegistryCredentialSpec = serde_json::from_value(spec).unwrap();
        let longest = longest.map(TimeDelta::seconds);
        let RotationSchedule { lifetime, interval, overlap, .. } =
            Settings::schedule(&spec.source_named(None)?, is_tenant, longest).ok()?;
        Some([lifetime, interval?, overlap].map(|duration| duration.num_seconds()))
    }

    fn seconds(rotation: Value, is_tenant: bool) -> Option<[i64; 3]> {
        within(None, rotation, is_tenant)
    }

    #[test]
    fn a_removed_source_has_the_overlap_of_its_resource() {
        let overlap = |rotation| schedule_of_removed(&serde_json::from_value(rotation).unwrap()).overlap;
        assert_eq!(overlap(json!({"overlap": "2h"})), TimeDelta::hours(2));
        assert_eq!(overlap(json!({"overlap": "9000h"})), DEFAULT_SCHEDULE.overlap);
        assert_eq!(overlap(json!({})), DEFAULT_SCHEDULE.overlap);
    }

    #[test]
    fn an_issuer_lowers_the_default_lifetime_and_no_other() {
        assert_eq!(within(Some(3600), json!({}), true), Some([3600, 600, 300]));
        assert_eq!(within(Some(300), json!({}), true), Some([300, 200, 300]));
        assert_eq!(within(Some(604_800), json!({}), true), Some([86_400, 600, 300]));
        assert_eq!(within(Some(300), json!({"lifetime": "15m"}), true), Some([900, 600, 300]));
    }

    #[test]
    fn fills_in_and_bounds_the_schedule() {
        assert_eq!(seconds(json!({}), true), Some([86_400, 600, 300]));
        assert_eq!(seconds(json!({"lifetime": "15m"}), true), Some([900, 600, 300]));
        assert_eq!(seconds(json!({"interval": "1m", "overlap": "12h"}), true), Some([30_000, 60, 43_200]));
        assert_eq!(seconds(json!({"lifetime": "30s"}), false), Some([30, 20, 300]));
        assert_eq!(seconds(json!({"lifetime": "30s"}), true), None);
        assert_eq!(seconds(json!({"lifetime": "10s", "interval": "8.5s"}), false), None);
        assert_eq!(seconds(json!({"lifetime": "24h", "interval": "1m", "overlap": "12h"}), false), None);
    }

    #[test]
    fn an_expiring_source_has_no_interval_but_the_one_that_it_is_given() {
        let interval =
            |rotation| read(rotation, SourceKind::Expiring, true).map(|schedule| schedule.interval);
        assert_eq!(interval(json!({})), Some(None));
        assert_eq!(interval(json!({"interval": "2h"})), Some(Some(TimeDelta::hours(2))));
        assert_eq!(interval(json!({"interval": "5s"})), None);
    }
}
