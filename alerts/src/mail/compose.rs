//! The subject and body of a mail: one alert, or a digest of several.

use std::cmp::Reverse;

use lettre::Message;
use lettre::message::Body;
use lettre::message::header::{
    ContentTransferEncoding, ContentType, HeaderName, HeaderValue, MimeVersion,
};
use twinlog_config::Email;

use crate::alert::{Alert, State};

/// SMTP's own limit.
const LONGEST_LINE_BYTES: usize = 998;
const LONGEST_SUBJECT_BYTES: usize = 200;

pub(super) fn mail(email: &Email, alerts: &[Alert]) -> Result<Message, lettre::error::Error> {
    // So that no out-of-office reply comes back.
    let automatic = HeaderValue::new(
        HeaderName::new_from_ascii_str("Auto-Submitted"),
        "auto-generated".into(),
    );
    let mut mail = Message::builder()
        .from(email.from.clone())
        .subject(subject(alerts))
        .message_id(None)
        .raw_header(automatic)
        .header(MimeVersion::default())
        .header(ContentType::TEXT_PLAIN);
    for to in &email.to {
        mail = mail.to(to.clone());
    }
    mail.body(encoded(text(alerts)))
}

/// A digest is named after the first of its worst alerts.
fn subject(alerts: &[Alert]) -> String {
    let worst = alerts
        .iter()
        .min_by_key(|alert| (alert.state == State::Cleared, Reverse(alert.severity)));
    let mut subject = String::from("[twinlog]");
    subject.extend(worst.map(|worst| format!(" {worst}")));
    match alerts {
        [only] => subject.extend(only.object.as_ref().map(|object| format!(": {object}"))),
        _ => subject += &format!(", and {} more", alerts.len().saturating_sub(1)),
    }
    subject.truncate(subject.floor_char_boundary(LONGEST_SUBJECT_BYTES));
    subject
}

fn text(alerts: &[Alert]) -> String {
    let mut text = String::new();
    for alert in alerts {
        let time = alert.time.instant().strftime("%F %T UTC");
        let lead = match alert.state {
            State::Raised => "",
            State::Cleared => "This is over: ",
        };
        text += &format!("{time}  {alert}\n{lead}{}\n\n", alert.message);
    }
    text + "`twinlog status` shows how things stand now, and `twinlog alerts` what is still active.\n"
}

/// Plain text stays as it is where it can, so that a filter or a pager's gateway can read it.
fn encoded(text: String) -> Body {
    if text.is_ascii() && text.lines().all(|line| line.len() <= LONGEST_LINE_BYTES) {
        let lines = text.replace('\n', "\r\n").into_bytes();
        return Body::dangerous_pre_encoded(lines, ContentTransferEncoding::SevenBit);
    }
    Body::new(text)
}

#[cfg(test)]
mod tests {
    use twinlog_journal::Timestamp;
    use twinlog_problems::Code;

    use super::*;
    use crate::tracker::tests::condition;

    #[test]
    fn a_digest_is_named_after_the_worst_that_was_raised() {
        let [fenced, lag, gap] = [Code::Fenced, Code::Lag, Code::Gap]
            .map(|code| Alert::raised("beta", &condition(code), Timestamp(0)));
        let alerts = [fenced.cleared(Timestamp(0)), lag, gap];
        assert_eq!(
            subject(&alerts),
            "[twinlog] error: gap (shop on beta), and 2 more"
        );
        assert_eq!(
            subject(&alerts[..1]),
            "[twinlog] cleared: fenced (shop on beta)"
        );
    }

    #[test]
    fn any_text_fits_through_a_server_that_takes_only_short_lines_of_ascii() {
        for text in ["é".to_owned(), "x".repeat(LONGEST_LINE_BYTES + 1)] {
            let body = String::from_utf8(encoded(text).into_vec()).unwrap();
            assert!(body.is_ascii() && body.lines().all(|line| line.len() < 80));
        }
    }
}
