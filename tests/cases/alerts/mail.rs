//! The ways to a mail server, and what happens when there is none.

use std::fs;
use std::net::TcpListener;

use rig::pair::Pair;
use rig::process::{Outcome, sh};
use rig::receivers::{MailServer, make_certificate};
use rig::until_true;
use serde_json::json;

use super::{assert_says, hooked, listed, pause_and_resume};

const PASSWORD: &str = "sésame ouvre";
const LOGIN: &str = "user = 'twinlog'\npassword_file = 'password'";

/// With no daemon. `keys` are for `[alerts.email]`.
fn try_mail(pair: &Pair, keys: &str) -> Outcome {
    let text = fs::read_to_string(&pair.a.config).unwrap();
    let rest = text.split("[alerts.email]").next().unwrap();
    fs::write(&pair.a.config, format!("{rest}[alerts.email]\n{keys}\n")).unwrap();
    let outcome = pair.a.run("alerts test");
    assert!(!format!("{outcome:?}").contains("ouvre"), "{outcome:?}");
    outcome
}

#[test]
fn a_password_leaves_the_machine_only_under_tls_to_a_server_that_is_trusted() {
    let pair = Pair::configured("");
    make_certificate(&pair.sandbox);
    // An address that is not loopback, within the test's own network.
    sh(pair.sandbox.top(), "ip address add 192.0.2.1/32 dev lo");
    let server = MailServer::start(&pair.sandbox, &["25:plain", "587:starttls", "465:smtps"]);
    fs::write(
        pair.sandbox.top().join("password"),
        format!("\u{feff}{PASSWORD}\r\n"),
    )
    .unwrap();
    let through = |url: &str, keys: &str| {
        try_mail(
            &pair,
            &format!("to = 'ops@example.org'\nsmtp = '{url}'\n{keys}"),
        )
    };
    let trusting = &*format!("{LOGIN}\nca_file = 'ca.pem'");

    for (url, keys, reason) in [
        ("smtp://192.0.2.1", LOGIN, "the password is not sent"),
        (
            "smtp://192.0.2.1:587",
            &format!("{trusting}\nstarttls = 'never'"),
            "the password is not sent",
        ),
        (
            "smtp://localhost",
            "starttls = 'always'",
            "STARTTLS is not supported",
        ),
        ("smtp://192.0.2.1:587", "", "certificate"),
        ("smtp://localhost:587", LOGIN, "certificate"),
        ("smtps://192.0.2.1", LOGIN, "certificate"),
        ("smtps://127.0.0.1", trusting, "certificate"),
    ] {
        through(url, keys).exits(1).says(reason);
    }
    assert_eq!((server.mails().len(), server.logins().len()), (0, 0));

    for (url, keys, has_tls) in [
        ("smtp://192.0.2.1", "", false),
        ("smtp://127.0.0.1", LOGIN, false),
        ("smtp://localhost:587", "", true),
        ("smtp://192.0.2.1:587", trusting, true),
        ("smtps://localhost", trusting, true),
    ] {
        through(url, keys).exits(0);
        let mail = server.mails().pop().unwrap();
        assert_eq!(
            [&mail["tls"], &mail["logged_in"]],
            [has_tls, !keys.is_empty()],
            "{url}"
        );
    }
    assert_eq!(server.mails().len(), 5);

    fs::write(pair.sandbox.top().join("password"), "ouvre").unwrap();
    through("smtps://localhost", trusting).exits(1).says("535");
    try_mail(
        &pair,
        "to = ['gone@example.org', 'ops@example.org']\nsmtp = 'smtp://localhost'",
    )
    .exits(1)
    .says("gone@example.org is refused");
    assert_eq!(server.mails()[5]["recipients"], json!(["ops@example.org"]));
}

#[test]
fn with_no_server_named_mail_goes_to_sendmail() {
    let pair = Pair::configured("");
    pair.a
        .run("alerts test")
        .exits(1)
        .says("alerts reach nobody");
    let top = pair.sandbox.top();
    // This also hides the machine's own.
    sh(top, "mkdir sbin; mount --bind sbin /usr/sbin");
    try_mail(&pair, "to = 'root'")
        .exits(1)
        .says("has no sendmail");

    let script = format!(
        "#!/bin/sh\n{{ echo \"$@\"; cat; }} >{}/sent\n",
        top.display()
    );
    fs::write(top.join("sbin/sendmail"), script).unwrap();
    sh(top, "chmod +x sbin/sendmail");
    try_mail(
        &pair,
        "to = ['root', 'Ops <ops@example.org>']\nfrom = 'db@example.org'",
    )
    .exits(0);
    let sent = fs::read_to_string(top.join("sent")).unwrap();
    assert!(
        sent.starts_with("-i -f db@example.org -- root@localhost ops@example.org\n"),
        "{sent}"
    );
    assert!(
        sent.contains("\nSubject: [twinlog] info: test (on alpha)\n"),
        "{sent}"
    );
}

#[test]
fn a_dead_server_holds_up_nothing_and_gets_the_storm_as_one_mail_when_it_is_back() {
    let email = "timeout = '1h'\n[alerts.email]\nto = 'ops@example.org'\nsmtp = 'smtp://127.0.0.1:2525'\nevents = ['paused']";
    let (mut pair, hook) = hooked("", email);
    let mute = TcpListener::bind("127.0.0.1:2525").unwrap();
    pause_and_resume(&pair.b);
    mute.set_nonblocking(true).unwrap();
    let _waiting = rig::until("the daemon calls", || mute.accept().ok());
    (1..10).for_each(|_| pause_and_resume(&pair.b));
    until_true("the command has them all", || {
        hook.story(&pair.b).len() == 20
    });
    pair.a.sh("echo 1 >file");
    pair.assert_equal();
    pair.b.stop();

    drop(mute);
    pair.b.start();
    assert_says(
        &hook.until(&pair.b, "mail-failed raised")["message"],
        "127.0.0.1 port 2525",
    );
    pair.b.run("status").exits(0).says("mail-failed");
    let trial = pair.b.run("alerts test --json").exits(1).json();
    let results = trial["channels"].as_array().unwrap().iter();
    assert_eq!(
        Vec::from_iter(results.map(|each| &each["result"])),
        ["absent", "failed", "sent"]
    );
    assert_eq!(trial["sender"], "daemon");

    let server = MailServer::start(&pair.sandbox, &["2525:plain"]);
    let digest = server.until("paused");
    assert_eq!(
        digest["headers"]["Subject"],
        "[twinlog] info: paused (shop on beta), and 19 more"
    );
    hook.until(&pair.b, "mail-failed cleared");
    assert_eq!(
        (server.mails().len(), &listed(&pair.b)["active"]),
        (1, &json!([]))
    );
}
