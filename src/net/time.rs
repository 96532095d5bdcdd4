//! Times that a server states, in types too narrow for any later sum to overflow.

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime, TimeDelta, Utc};
use serde::Deserialize;

use super::BadReply;

const MAX_CLOCK_OFFSET: TimeDelta = TimeDelta::days(3653);

/// A time in the years 1970 to 9999. A bare date means the start of that day.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Timestamp(DateTime<Utc>);

impl TryFrom<String> for Timestamp {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let day = |_| text.parse::<NaiveDate>().map(|day| day.and_time(NaiveTime::MIN).and_utc());
        let time = text.parse::<DateTime<Utc>>().or_else(day).ok();
        time.filter(|time| (1970..=9999).contains(&time.year())).map(Self).ok_or("not a plausible time")
    }
}

impl From<Timestamp> for DateTime<Utc> {
    fn from(time: Timestamp) -> Self {
        time.0
    }
}

/// A server's clock minus ours: at most ten years either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockOffset(TimeDelta);

impl ClockOffset {
    /// From the `Date` header of a reply, which was written between `sent` and `received` by our clock.
    /// None if it is no date.
    pub fn measure(
        date: &str,
        sent: DateTime<Utc>,
        received: DateTime<Utc>,
    ) -> Result<Option<Self>, BadReply> {
        let Some(date) = http_date(date) else { return Ok(None) };
        let offset = date - received;
        if offset.abs() > MAX_CLOCK_OFFSET {
            return Err(BadReply::Implausible("Date header"));
        }
        // The header is cut to the second.
        let clocks_may_agree = date <= received && sent - date < TimeDelta::seconds(1);
        Ok(Some(Self(if clocks_may_agree {
            TimeDelta::zero()
        } else {
            offset + TimeDelta::milliseconds(500)
        })))
    }
}

impl From<ClockOffset> for TimeDelta {
    fn from(offset: ClockOffset) -> Self {
        offset.0
    }
}

/// The date may be in any year, so only subtract it: adding to it could overflow.
pub(super) fn http_date(value: &str) -> Option<DateTime<Utc>> {
    DateTime::parse_from_rfc2822(value).ok().map(|date| date.to_utc())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(milliseconds: i64) -> DateTime<Utc> {
        DateTime::from_timestamp_millis(milliseconds).unwrap()
    }

    #[test]
    fn an_offset_is_reported_only_beyond_the_headers_precision() {
        for (date, sent, received, offset) in [
            (10_000, 10_900, 10_990, 0),
            (10_000, 10_900, 11_200, 0),
            (25_000, 10_000, 25_100, 0),
            (1_210_000, 10_400, 10_500, 1_200_000),
            (86_410_000, 10_400, 10_500, 86_400_000),
            (10_000, 1_210_400, 1_210_500, -1_200_000),
        ] {
            let measured = ClockOffset::measure(&at(date).to_rfc2822(), at(sent), at(received));
            assert_eq!(measured, Ok(Some(ClockOffset(TimeDelta::milliseconds(offset)))));
        }
    }

    #[test]
    fn the_last_date_that_can_be_written_is_no_clock() {
        let measure = |date| ClockOffset::measure(date, at(0), at(0));
        assert_eq!(measure("31 Dec 262142 23:59:59 GMT"), Err(BadReply::Implausible("Date header")));
        assert_eq!(measure("today"), Ok(None));
    }

    #[test]
    fn a_timestamp_is_read_as_gitlab_writes_it() {
        let read = |text: &str| Timestamp::try_from(text.to_owned()).ok().map(|time| time.0.to_rfc3339());
        assert_eq!(read("2026-03-03T12:00:00.000+02:00").unwrap(), "2026-03-03T10:00:00+00:00");
        assert_eq!(read("9999-12-31").unwrap(), "9999-12-31T00:00:00+00:00");
        assert_eq!(["+262142-12-31T23:59:59Z", "0001-01-01", "never"].map(read), [None, None, None]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_stated_time_can_be_moved_by_any_offset(
            year in prop_oneof![1960..2050, 9990..10_010, 0..270_000],
            clock_year in prop_oneof![2000..2050, 0..270_000],
            zone in "[+-][01][0-9]",
        ) {
            let now = at(1_800_000_000_000);
            let offset = ClockOffset::measure(&format!("31 Dec {clock_year} 23:59:60 {zone}00"), now, now);
            prop_assert!(offset.is_ok() || !(2018..2036).contains(&clock_year));
            let time = Timestamp::try_from(format!("{year:+05}-12-31T23:59:59{zone}:00"));
            prop_assert!(time.is_ok() || !(1970..9999).contains(&year));
            if let (Ok(Some(offset)), Ok(time)) = (offset, time) {
                prop_assert!((1959..=10_010).contains(&(time.0 - offset.0).year()));
            }
        }
    }
}
