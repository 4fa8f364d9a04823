//! Changes of role, judged by a ledger of what the application was told.

mod application;
mod delivery;
mod doubts;
mod failover;
mod fences;
mod loss;
mod order;
mod readers;
mod rejoin;
mod switchover;

use std::fs;

use rig::pair::{Node, Pair};
use rig::postgres::{Databases, Server};
use rig::tree::Tree;

/// Each hook notes that it has run, in the file `hooks`. It then runs the script that is named after it,
/// if there is one.
pub(crate) fn add_hooks(pair: &Pair, names: &[&str], timeout: &str) {
    let top = pair.sandbox.top().display();
    let hook = |name| {
        format!(
            "{name} = ['sh', '-c', 'cd {top}; echo $0 $TWINLOG_NODE $TWINLOG_OLD_PRIMARY $TWINLOG_NEW_PRIMARY >>hooks; ! [ -e $0 ] || . ./$0', '{name}']\n"
        )
    };
    pair.add_to_config(&format!(
        "[hooks]\ntimeout = '{timeout}'\n{}",
        String::from_iter(names.iter().map(hook))
    ));
}

fn set_hook(pair: &Pair, name: &str, script: &str) {
    fs::write(pair.sandbox.top().join(name), script).unwrap();
}

/// Those since the last call.
pub(crate) fn hooks_run(pair: &Pair) -> Vec<String> {
    let file = pair.sandbox.top().join("hooks");
    let lines = fs::read_to_string(&file)
        .unwrap_or_default()
        .lines()
        .map(String::from)
        .collect();
    fs::write(file, "").unwrap();
    lines
}

#[track_caller]
fn assert_files_fenced(node: &Node) {
    // A call may be cut off, as the mount of a node that was deposed gives way to a fence.
    let error = rig::until("the mount has given way", || {
        let error = fs::write(node.tree.join("intruder"), "").unwrap_err();
        (![Some(libc::ECONNABORTED), Some(libc::ENOTCONN)].contains(&error.raw_os_error()))
            .then_some(error)
    });
    assert_eq!(
        error.kind(),
        std::io::ErrorKind::ReadOnlyFilesystem,
        "on {}",
        node.name
    );
}

#[track_caller]
pub(crate) fn assert_fenced(node: &Node, server: &Server) {
    assert_files_fenced(node);
    server
        .try_sql("INSERT INTO orders (name) VALUES ('intruder')")
        .exits(1)
        .says("read-only");
    server
        .try_sql("CREATE TABLE intruder ()")
        .exits(1)
        .says("read-only");
}

/// Whichever of them is the primary.
#[track_caller]
fn assert_same_files(one: &Node, other: &Node) {
    one.wait();
    one.beneath(Tree::read)
        .assert_same(&other.beneath(Tree::read));
    one.run("status").exits(0);
    other.run("status").exits(0);
}

#[track_caller]
fn assert_same(pair: &Databases) {
    pair.assert_equal();
    assert_same_files(&pair.a, &pair.b);
}

/// The copies that it has needed so far.
fn copies(node: &Node) -> usize {
    node.log().matches("needs a copy of").count() + node.log().matches("resynced ").count()
}

/// The status code.
fn get(port: u16, route: &str) -> u16 {
    use std::io::Write;
    let mut socket = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    write!(socket, "GET {route} HTTP/1.1\r\nHost: shop\r\n\r\n").unwrap();
    std::io::read_to_string(socket)
        .unwrap()
        .split(' ')
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
}

/// alpha gets the port 8001, and beta 8002.
fn add_http(pair: &Pair) {
    pair.edit_config("'alpha/state'", "'alpha/state', http = '127.0.0.1:8001'");
    pair.edit_config("'beta/state'", "'beta/state', http = '127.0.0.1:8002'");
}
