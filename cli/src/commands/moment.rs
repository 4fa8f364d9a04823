//! A place in the journal as a user gives it: a position or a time.

use std::cmp::Ordering;
use std::str::FromStr;

use jiff::civil::{DateTime, Time};
use jiff::{Timestamp, ZonedDateTime};
use twinlog_journal::{EpochNumber, Position, Sequence};
use twinlog_replicator::Skip;

const FORMS: &str = "write a position such as 1:4200, a time such as \"2030-01-31 14:05\" \
                     or 14:05:00, or an age such as 10m";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Moment {
    Position(Position),
    Sequence(Sequence),
    Time(Timestamp),
}

impl FromStr for Moment {
    type Err = &'static str;

    /// A time with no offset is local.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let now = ZonedDateTime::now();
        let position = || {
            // With a leading zero it is a time of day.
            if text.starts_with('0') {
                return None;
            }
            let (epoch, sequence) = text.split_once(':')?;
            let epoch = EpochNumber(epoch.parse().ok()?);
            let sequence = Sequence(sequence.parse().ok()?);
            Some(Self::Position(Position { epoch, sequence }))
        };
        let local = || {
            let today = || Some(now.date().to_datetime(text.parse::<Time>().ok()?));
            let civil = text.parse::<DateTime>().ok().or_else(today)?;
            now.time_zone().to_timestamp(civil).ok()
        };
        let age = || {
            let age = humantime::parse_duration(text.trim_end_matches("ago").trim()).ok()?;
            now.timestamp().checked_sub(age).ok()
        };
        let time = || text.parse().ok().or_else(local).or_else(age);
        let sequence = text.parse().ok().map(Sequence).map(Self::Sequence);
        let place = sequence.or_else(position);
        place.or_else(|| time().map(Self::Time)).ok_or(FORMS)
    }
}

impl Moment {
    /// All that came before it.
    pub(super) fn skip(self) -> Skip {
        match self {
            Self::Position(Position { sequence, .. }) | Self::Sequence(sequence) => {
                Skip::Through(Sequence(sequence.0.saturating_sub(1)), Vec::new())
            }
            Self::Time(time) => Skip::Before(time.into()),
        }
    }

    /// Where an entry stands, compared with this.
    pub(super) fn place(self, position: Position, time: Timestamp) -> Ordering {
        match self {
            Self::Position(moment) => position.cmp(&moment),
            Self::Sequence(moment) => position.sequence.cmp(&moment),
            Self::Time(moment) => time.cmp(&moment),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_and_times_are_told_apart() {
        let epoch = EpochNumber(2);
        let sequence = Sequence(30);
        assert_eq!(
            "2:30".parse(),
            Ok(Moment::Position(Position { epoch, sequence }))
        );
        assert_eq!("30".parse(), Ok(Moment::Sequence(sequence)));
        let exact = Moment::Time(Timestamp::from_second(3600).unwrap());
        assert_eq!("1970-01-01T03:00:00+02:00".parse(), Ok(exact));
        for time in [
            "02:30",
            "14:05:00",
            "2030-01-31",
            "2030-01-31 14:05",
            "10m",
            "2h ago",
        ] {
            assert!(matches!(time.parse(), Ok(Moment::Time(_))), "{time}");
        }
        for bad in ["", "soon", "-1", "1:2:3:4"] {
            assert_eq!(bad.parse::<Moment>(), Err(FORMS));
        }
    }
}
