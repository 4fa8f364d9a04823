//! `twinlog status --watch`: a screen on a terminal, and otherwise lines that can be logged.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, raise};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{MissedTickBehavior, interval};
use twinlog_daemon::Client;
use twinlog_daemon::status::Status;
use twinlog_problems::{Exit, Failure};

use super::screen::Screen;
use super::trend::Trends;
use crate::output::page::{BAD, Page, Span};
use crate::output::{Output, failure_json, local_time, written};

pub(super) async fn run(
    client: &Client<'_>,
    every: Duration,
    output: Output,
) -> Result<Exit, Failure> {
    let catch = |caught: Signal| {
        signal(SignalKind::from_raw(caught as i32))
            .map_err(|cause| Failure::failed(format!("cannot catch {caught}: {cause}")))
    };
    let mut interrupt = catch(Signal::SIGINT)?;
    let mut terminate = catch(Signal::SIGTERM)?;
    let mut quit = catch(Signal::SIGQUIT)?;
    let mut suspend = catch(Signal::SIGTSTP)?;
    let mut trends = Trends::default();
    loop {
        let screen = match output {
            Output::Text => Screen::enter(),
            Output::Json => None,
        };
        tokio::select! {
            failure = follow(client, every, output, screen.as_ref(), &mut trends) => return Err(failure),
            _ = interrupt.recv() => return Ok(Exit::Fine),
            _ = terminate.recv() => return Ok(Exit::Fine),
            _ = quit.recv() => return Ok(Exit::Fine),
            _ = suspend.recv() => {}
        }
        // The shell gets its screen back for as long as this is suspended.
        drop(screen);
        let _ = raise(Signal::SIGSTOP);
    }
}

/// It outlasts a daemon that has yet to start, or that restarts.
async fn follow(
    client: &Client<'_>,
    every: Duration,
    output: Output,
    screen: Option<&Screen>,
    trends: &mut Trends,
) -> Failure {
    let mut ticks = interval(every);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let answer = match client.status().await {
            Err(failure) if failure.exit != Exit::Unreachable => return failure,
            answer => answer,
        };
        trends.note(Instant::now(), answer.as_ref().ok());
        let time = local_time(jiff::Timestamp::now());
        let shown = match screen {
            Some(screen) => {
                written(screen.draw(&page(&answer, trends), &format!("{time}; Ctrl-C ends this")))
            }
            None => log(&answer, trends, &time, output),
        };
        if let Err(failure) = shown {
            return failure;
        }
    }
}

fn page(answer: &Result<Status, Failure>, trends: &Trends) -> Page {
    match answer {
        Ok(status) => trends.page(status),
        Err(failure) => {
            let mut page = Page::default();
            let verdict = Span::new(BAD, "unreachable:");
            page.paragraph(0, &[verdict, Span::plain(&failure.message)]);
            page
        }
    }
}

fn log(
    answer: &Result<Status, Failure>,
    trends: &Trends,
    time: &str,
    output: Output,
) -> Result<(), Failure> {
    let (document, text) = match answer {
        Ok(status) => (trends.json(status), trends.text(status)),
        Err(failure) => (
            failure_json(failure),
            format!("unreachable: {}", failure.message),
        ),
    };
    output.print(&document, format!("{time} {text}"))
}
