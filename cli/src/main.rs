//! The `twinlog` command: its configuration, its verbs, and the daemon's wiring.

mod alerts;
mod args;
mod commands;
mod config;
mod control;
mod daemon;
mod duty;
mod failure;
mod http;
mod jobs;
mod key_file;
mod metrics;
mod offline;
mod output;
mod page;
mod program;
mod progress;
mod service;
#[cfg(test)]
mod simulation;
mod status;
mod switch;

use std::process::ExitCode;

use clap::Parser;

use crate::args::Args;
use crate::failure::{Exit, Failure};
use crate::output::Output;

fn main() -> ExitCode {
    let exit = match Args::try_parse() {
        Ok(args) => {
            let output = args.global.output();
            run(args).unwrap_or_else(|failure| output.fail(&failure))
        }
        Err(error) if error.use_stderr() && std::env::args_os().any(|arg| arg == "--json") => {
            let text = error.render().to_string();
            Output::Json.fail(&Failure::usage(
                text.trim_start_matches("error: ").trim_end(),
            ))
        }
        Err(error) => error.exit(),
    };
    ExitCode::from(exit as u8)
}

fn run(args: Args) -> Result<Exit, Failure> {
    let runtime = tokio::runtime::Runtime::new()
        .map_err(|cause| Failure::failed(format!("cannot start threads: {cause}")))?;
    let outcome = runtime.block_on(commands::dispatch(args));
    // A daemon's tasks never end by themselves.
    std::mem::forget(runtime);
    outcome
}
