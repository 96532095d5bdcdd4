//! When a token is rotated, and until when its successor lives. Pure. All times are by GitLab's clock.

use chrono::{DateTime, NaiveDate, NaiveTime, TimeDelta, Utc};

use super::secret::PastRotation;

const DAY: TimeDelta = TimeDelta::days(1);
/// A life is rounded up to a whole day, so a token that has this much more was not made for that life.
const EXCESS: TimeDelta = TimeDelta::days(2);
/// The shortest life that is accepted. With less, a token could end before the daily limit lets it be rotated again.
pub const SHORTEST_GRANT: TimeDelta = TimeDelta::days(2);

#[derive(Clone, Copy, Debug)]
pub struct SelfRotationSchedule {
    /// What was asked for, or what GitLab granted this token if that is less.
    pub life: TimeDelta,
    pub expires_at: Option<DateTime<Utc>>,
    /// When this token was made, if a rotation made it.
    made_at: Option<DateTime<Utc>>,
}

impl SelfRotationSchedule {
    pub fn new(asked: TimeDelta, expires_at: Option<DateTime<Utc>>, made_by: Option<&PastRotation>) -> Self {
        let granted = made_by.filter(|it| it.shortened).and_then(|it| Some(it.expires_at? - it.at));
        let life = granted.map_or(asked, |granted| granted.clamp(TimeDelta::zero(), asked));
        Self { life, expires_at, made_at: made_by.map(|it| it.at) }
    }

    pub fn due_at(&self, now: DateTime<Utc>) -> DateTime<Utc> {
        let due = match self.expires_at {
            Some(expiry) if expiry - now <= self.life + EXCESS => expiry - self.life / 2,
            _ => now,
        };
        // A rotation in the future was timed by a wrong clock, and must not let the token run out.
        let made_at = self.made_at.filter(|at| *at < now + DAY);
        made_at.map_or(due, |at| due.max(at + DAY))
    }
}

/// The first date that gives a token this life: it ends as that day begins.
pub fn expiry_date(life: TimeDelta, now: DateTime<Utc>) -> NaiveDate {
    (now + life + DAY - TimeDelta::nanoseconds(1)).date_naive()
}

pub fn start_of(date: NaiveDate) -> DateTime<Utc> {
    date.and_time(NaiveTime::MIN).and_utc()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(hours: i64) -> DateTime<Utc> {
        DateTime::UNIX_EPOCH + TimeDelta::hours(hours)
    }

    #[test]
    fn a_life_is_rounded_up_to_a_whole_day() {
        let hours = |now| (start_of(expiry_date(TimeDelta::hours(72), at(now))) - at(now)).num_hours();
        assert_eq!([0, 1, 23, 24].map(hours), [72, 95, 73, 72]);
    }

    #[test]
    fn a_token_is_due_at_half_of_its_life_or_with_too_much_but_once_a_day() {
        let made = |made, expiry: Option<i64>, shortened| PastRotation {
            from: String::new(),
            to: String::new(),
            at: at(made),
            expires_at: expiry.map(at),
            shortened,
        };
        // It is hour 100, and the life asked for is 720 hours.
        for (expiry, made_by, due) in [
            (Some(820), None, 460),
            (Some(868), None, 508),
            (Some(869), None, 100),
            (None, None, 100),
            (Some(101), None, -259),
            (None, Some(made(90, None, false)), 114),
            (None, Some(made(9000, None, false)), 100),
            (Some(250), Some(made(90, Some(250), true)), 170),
            // The annotation was raised since.
            (Some(170), Some(made(90, Some(170), false)), 114),
        ] {
            let schedule = SelfRotationSchedule::new(TimeDelta::hours(720), expiry.map(at), made_by.as_ref());
            assert_eq!(schedule.due_at(at(100)), at(due), "{schedule:?}");
        }
    }
}
