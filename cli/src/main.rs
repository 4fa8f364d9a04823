//! The `twinlog` binary.

use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use twinlog::{Args, Output, RealStores, dispatch};
use twinlog_files::LockingAllocator;
use twinlog_problems::{Exit, Failure};

#[global_allocator]
static ALLOCATOR: LockingAllocator = LockingAllocator;

fn main() -> ExitCode {
    twinlog_replicator::memory::keep_no_large_blocks();
    let exit = match Args::try_parse() {
        Ok(args) => {
            let output = args.output();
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
    let outcome = runtime.block_on(dispatch(args, Arc::new(RealStores::default())));
    // A daemon's tasks never end by themselves.
    std::mem::forget(runtime);
    outcome
}
