//! Connection strings, `PG…` variables, service files and TLS, with psql as the judge.

use std::fs;

use nix::sys::signal::Signal;

use super::ITEMS;
use rig::postgres::{Databases, programs};
use rig::process::{Outcome, command, sh};

/// Each of `own`, `signed`, `numeric` and `client` has only a common name, and no extensions.
const CERTIFICATES: &str = r#"
    request() { openssl req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=$2 -keyout $1.key -out $1.csr; }
    sign() { request $1 $2; openssl x509 -req -in $1.csr -CA root.crt -CAkey root.key -CAcreateserial -out $1.crt "${@:3}"; }
    request own localhost; openssl x509 -req -in own.csr -signkey own.key -out own.crt
    request root root; openssl x509 -req -in root.csr -signkey root.key -out root.crt -extfile <(echo basicConstraints=CA:true)
    sign signed localhost; sign numeric 127.0.0.1; sign client postgres
    sign named localhost -extfile <(echo 'subjectAltName=DNS:*.shop.test,IP:127.0.0.1')
    openssl pkey -in client.key -aes128 -passout pass:hunter2 -out locked.key
    printf '[ca]\ndefault_ca=own\n[own]\ndatabase=index\ndefault_md=sha256\ndefault_crl_days=9\n' >ca.conf; touch index
    ca() { openssl ca -config ca.conf -cert root.crt -keyfile root.key "$@"; }
    ca -gencrl -out empty.crl; ca -revoke signed.crt; ca -gencrl -out revoked.crl
    mkdir crls .postgresql; cp revoked.crl crls; openssl rehash crls; chmod 600 *.key"#;

/// One server to try connections on. Paths are relative to the scratch folder, which is also `HOME`.
struct Trials(Databases);

impl Trials {
    fn new() -> Self {
        let pair = Databases::configured("", "ALTER ROLE postgres PASSWORD 'hunter2'");
        sh(pair.sandbox.top(), CERTIFICATES);
        Self(pair)
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        sh(self.0.sandbox.top(), script)
    }

    /// Restarts the server. `rules` are lines of `pg_hba.conf`, and no `certificate` means no TLS.
    fn serve(&mut self, certificate: Option<&str>, rules: &str) {
        let data = self.0.primary.home.join("data");
        let rules = format!("local all all peer\n{rules}\n");
        fs::write(data.join("pg_hba.conf"), rules).unwrap();
        if let Some(name) = certificate {
            let data = data.display();
            self.sh(&format!(
                "cp {name}.crt {data}/server.crt; cp {name}.key {data}/server.key; cp root.crt {data}
                 chown postgres {data}/server.*"
            ));
        }
        let server = &mut self.0.primary;
        server.configure(&format!(
            "ssl = {}\nssl_ca_file = 'root.crt'",
            certificate.is_some()
        ));
        server.stop(Signal::SIGINT);
        server.start();
    }

    /// In `settings`, the words in capitals are variables, and the rest are keywords. Returns what
    /// `twinlog check` and pg_dump found wrong, if anything, and how psql fared.
    fn attempt(&self, settings: &str) -> (Option<String>, Outcome) {
        let (variables, keywords): (Vec<&str>, Vec<&str>) = settings
            .split_whitespace()
            .partition(|word| word.starts_with(char::is_uppercase));
        let string = format!("dbname=shop user=postgres {}", keywords.join(" "));
        self.0.connect_by(&string, &self.0.backup.url(), "");
        let top = self.0.sandbox.top();
        let run = |program: &mut std::process::Command| {
            let given = variables.iter().map(|word| word.split_once('=').unwrap());
            program.env("PGHOST", "localhost").env("HOME", top);
            Outcome::of(program.current_dir(top).envs(given))
        };
        let check = run(&mut self.0.a.command("check --json"));
        let printed = format!("{}{}", check.stdout, check.stderr);
        assert!(!printed.contains("hunter2"), "{printed}");
        let psql = run(command(programs().join("psql")).args(["-Xwc", "SELECT", &string]));
        let report: serde_json::Value = serde_json::from_str(&check.stdout).unwrap_or_default();
        let mut findings = report["checks"].as_array().into_iter().flatten();
        let works = findings.any(|one| one["check"] == "pg_dump" && one["result"] == "ok");
        ((!works).then_some(printed), psql)
    }

    #[track_caller]
    fn both_connect(&self, settings: &str) {
        let (fault, psql) = self.attempt(settings);
        assert_eq!(psql.code, Some(0), "{settings}: {psql:?}");
        assert_eq!(fault, None, "{settings}");
    }

    #[track_caller]
    fn both_refuse(&self, settings: &str, reason: &str) {
        let psql = self.refuses(settings, reason);
        assert_ne!(psql.code, Some(0), "psql takes {settings}");
    }

    /// For a keyword that psql 15 lacks.
    #[track_caller]
    fn connects(&self, settings: &str) {
        assert_eq!(self.attempt(settings).0, None, "{settings}");
    }

    /// Returns how psql fared.
    #[track_caller]
    fn refuses(&self, settings: &str, reason: &str) -> Outcome {
        let (fault, psql) = self.attempt(settings);
        let fault = fault.unwrap_or_else(|| panic!("twinlog takes {settings}"));
        assert!(fault.contains(reason), "{settings}: {fault}");
        assert!(!fault.contains("pg_dump failed"), "{settings}: {fault}");
        psql
    }
}

#[test]
fn a_servers_certificate_is_judged_as_psql_judges_it() {
    let mut trials = Trials::new();
    let rule = "hostssl all all all trust";
    let full = "sslmode=verify-full sslrootcert=root.crt";
    let invalid = "invalid peer certificate";
    trials.serve(Some("own"), rule);
    trials.both_connect("sslmode=require");
    trials.both_connect("sslmode=verify-full sslrootcert=own.crt");
    trials.both_refuse("sslmode=require sslrootcert=root.crt", invalid);
    trials.both_refuse("sslmode=verify-ca", "needs sslrootcert");

    trials.serve(Some("numeric"), rule);
    trials.both_connect(&format!("{full} host=127.0.0.1"));
    trials.both_refuse(full, "not for the host localhost");

    trials.serve(Some("named"), rule);
    trials.both_connect(&format!("{full} host=db.shop.test hostaddr=127.0.0.1"));
    trials.both_connect(&format!("{full} host=127.0.0.1"));
    trials.both_refuse(full, "not for the host localhost");

    trials.serve(Some("signed"), rule);
    trials.both_connect("sslmode=verify-ca sslrootcert=root.crt host=127.0.0.1");
    trials.both_connect(&format!("{full} sslcrl=empty.crl"));
    trials.both_refuse(&format!("{full} host=127.0.0.1"), invalid);
    trials.connects("sslrootcert=system SSL_CERT_FILE=root.crt");
    trials.both_refuse("sslrootcert=system sslmode=verify-full", invalid);
    for list in [
        "sslcrl=revoked.crl",
        "PGSSLCRL=revoked.crl",
        "sslcrldir=crls",
    ] {
        trials.both_refuse(&format!("{full} {list}"), "certificate revoked");
    }
    trials.refuses(
        &format!("{full} sslcrl=absent"),
        "cannot use absent as sslcrl",
    );
    trials.refuses(
        &format!("{full} sslcrl=ca.conf"),
        "cannot use ca.conf as sslcrl",
    );
    trials.refuses("sslcrl=revoked.crl", "needs sslrootcert");
    trials.sh("cp root.crt .postgresql; cp revoked.crl .postgresql/root.crl");
    trials.both_refuse("sslmode=require", "certificate revoked");
}

#[test]
fn each_way_in_that_pg_hba_leaves_is_found_unless_it_is_forbidden() {
    let mut trials = Trials::new();
    trials.serve(Some("signed"), "hostnossl all all all md5");
    trials.both_connect("password=hunter2");
    trials.both_connect("password=hunter2 sslrootcert=own.crt");
    trials.both_refuse("password=hunter2 sslmode=require", "no pg_hba.conf entry");
    trials.both_refuse(
        "password=wrong",
        "without TLS: password authentication failed",
    );
    trials.both_refuse(
        "password=hunter2 channel_binding=require",
        "without channel binding",
    );

    trials
        .0
        .primary
        .configure("ssl_max_protocol_version = 'TLSv1.2'");
    trials.serve(Some("signed"), "hostssl all all all scram-sha-256");
    trials.both_connect("password=hunter2 sslmode=allow channel_binding=require");
    trials.connects("password=hunter2 require_auth=md5,scram-sha-256 channel_binding=disable");
    trials.refuses("password=hunter2 PGREQUIREAUTH=!scram-sha-256", "forbids");
    trials.both_refuse(
        "sslmode=require ssl_min_protocol_version=TLSv1.3",
        "protocol version",
    );

    trials.0.primary.configure("ssl_max_protocol_version = ''");
    trials.serve(Some("signed"), "hostssl all all all cert");
    let client = "sslmode=require sslcert=client.crt";
    trials.both_connect(&format!("{client} sslkey=client.key"));
    trials.both_connect(&format!("{client} sslkey=locked.key sslpassword=hunter2"));
    trials.both_refuse(
        &format!("{client} sslkey=locked.key sslpassword=hunter22"),
        "sslpassword",
    );
    trials.both_refuse(&format!("{client} sslkey=own.key"), "cannot use own.key");
    trials.both_refuse(
        "sslmode=require sslcert=own.crt sslkey=own.key",
        "unknown ca",
    );
    trials.refuses(
        &format!("{client} sslkey=client.key sslcertmode=disable"),
        "client certificate",
    );
    let direct = format!("{client} sslkey=client.key sslnegotiation=direct");
    let (fault, psql) = trials.attempt(&direct);
    assert_eq!(fault.is_none(), psql.code == Some(0), "{fault:?} {psql:?}");

    let server = &trials.0.primary;
    server.configure(&format!(
        "unix_socket_directories = '@shop, {}'",
        server.home.display()
    ));
    trials.serve(None, "host all all all trust");
    trials.both_connect("keepalives_idle=30 keepalives_count=3 tcp_user_timeout=9000");
    trials.both_refuse("PGREQUIRESSL=1", "offers no TLS");
    trials.refuses(
        "require_auth=scram-sha-256",
        "the authentication method none",
    );
    trials.connects("host=@shop requirepeer=postgres");
    trials.both_refuse("host=@shop requirepeer=root", "it runs as postgres");
}

#[test]
fn each_setting_is_honoured_or_refused_wherever_it_comes_from() {
    let trials = Trials::new();
    for (settings, reason) in [
        ("PGSSLMODE=verify_full", "the variable PGSSLMODE"),
        ("PGPORT=x", "the variable PGPORT"),
        ("PGCONNECT_TIMEOUT=soon", "whole number"),
        ("PGGSSENCMODE=require", "no GSSAPI"),
        ("PGTARGETSESSIONATTRS=standby", "takes writes"),
        ("PGSERVICE=absent", "is not defined"),
        ("hostaddr=localhost", "IP address"),
        ("require_auth=md5,!none", "list of methods"),
        ("sslrootcert=system PGSSLMODE=require", "too weak"),
        ("ssl_max_protocol_version=TLSv1", "is below"),
        ("oauth_client_secret=hunter2", "no OAuth"),
    ] {
        trials.both_refuse(settings, reason);
    }

    // The string comes before the service, and the service before the variables.
    trials.sh("printf '[other]\\nport=1\\n[shop]\\n# the primary\\nuser=nobody\\nport=5432\\npassword=hunter2\\n' >.pg_service.conf
               printf '[shop]\\npassword hunter2\\n' >pg_service.conf");
    trials.both_connect("service=shop PGPORT=x PGTZ=Asia/Tokyo PGSYSCONFDIR=.");
    trials.both_refuse("service=shop PGSERVICEFILE=pg_service.conf", "line 2 of");
    trials.both_refuse(
        "service=shop PGSERVICEFILE=ca.conf PGSYSCONFDIR=.",
        "line 2 of",
    );

    trials.both_connect("PGSERVICE=shop PGOPTIONS=--log_statement=all");
    let log = trials.0.primary.log();
    assert!(log.contains("twinlog.unfenced"), "twinlog's own statements");
    assert!(log.contains("pg_catalog.pg_is_in_recovery()"), "pg_dump's");
}

#[test]
fn pg_dump_uses_twinlogs_own_connection_and_is_given_no_secret() {
    let mut trials = Trials::new();
    trials.serve(Some("signed"), "hostssl all all all scram-sha-256");
    trials.sh(&format!(
        r#"mkdir real; mount --bind {0}/.. real; cp root.crt .postgresql
           printf '#!/bin/sh\n{{ env; echo "$@"; }} >given; exec real/bin/pg_dump "$@"\n' >pg_dump
           chmod 755 pg_dump; mount --bind pg_dump {0}/pg_dump"#,
        programs().display()
    ));
    let (fault, _) = trials.attempt(
        "password=hunter2 sslmode=verify-full channel_binding=require require_auth=scram-sha-256",
    );
    assert_eq!(fault, None);
    let given = trials.sh("cat given");
    assert!(given.contains("--host @twinlog"), "{given}");
    assert!(
        !given.contains("hunter2") && !given.contains("PGPASS"),
        "{given}"
    );
}

#[test]
fn tcp_works_with_scram_tls_and_each_way_to_give_a_password() {
    let mut pair = Databases::configured("", ITEMS);
    for server in [&mut pair.primary, &mut pair.backup] {
        sh(
            &server.home,
            "openssl req -x509 -nodes -subj /CN=localhost -out data/server.crt -keyout data/server.key 2>/dev/null
             chown postgres data/server.*; cp data/server.crt root.crt
             printf 'local all all peer\\nhostssl all all all scram-sha-256\\n' >data/pg_hba.conf",
        );
        server.admin(
            "ALTER ROLE postgres PASSWORD 'p@ss:word'; CREATE ROLE plain LOGIN PASSWORD 'x'",
        );
        server.configure("ssl = on");
        server.stop(Signal::SIGINT);
        server.start();
    }
    let passfile = pair.sandbox.top().join("passwords");
    fs::write(&passfile, "localhost:5433:*:postgres:p@ss\\:word\n").unwrap();
    sh(pair.sandbox.top(), "chmod 600 passwords");
    let backup = format!(
        "host=localhost port=5433 dbname=shop user=postgres passfile={}",
        passfile.display()
    );
    let [root, wrong_root] = [&pair.primary, &pair.backup]
        .map(|server| server.home.join("root.crt").display().to_string());
    let url = |login: &str, host: &str, options: &str| {
        format!("postgresql://{login}@{host}/shop?{options}")
    };
    let login = "postgres:p%40ss%3Aword";
    let verified = format!("sslmode=verify-full&sslrootcert={root}");

    for (primary, code, report) in [
        (url("postgres", "localhost", ""), 2, "asks for a password"),
        (
            url("postgres:wrong", "localhost", ""),
            1,
            "password authentication failed",
        ),
        (
            url(login, "localhost", "sslmode=disable"),
            1,
            "no pg_hba.conf entry",
        ),
        (url("plain:x", "localhost", ""), 2, "not a superuser"),
    ] {
        pair.connect_by(&primary, &backup, "");
        pair.a.failed_start().exits(code).says(report);
    }
    for unproven in [
        url(login, "127.0.0.1", &verified),
        url(login, "localhost", &verified.replace(&root, &wrong_root)),
    ] {
        pair.connect_by(&unproven, &backup, "");
        pair.a.start();
        pair.a
            .until_problem("store-down", "invalid peer certificate");
        pair.a.stop();
    }
    pair.connect_by(&url(login, "localhost", &verified), &backup, "");
    pair.start();
    pair.a.stop();
    pair.connect_by(
        &url("postgres", "localhost", "sslmode=require"),
        &backup,
        "",
    );
    pair.a.wrapper = &["PGPASSWORD=p@ss:word"];
    pair.a.start();
    pair.primary.sql(&super::insert(1, 50_000));
    pair.assert_equal_by_journal();
    assert!(!pair.a.log().contains("p@ss") && !pair.a.log().contains("p%40ss"));
}
