//! `twinlog completions` and `twinlog man`. Neither reads the configuration.

use std::fs;
use std::path::{Path, PathBuf};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use serde_json::json;
use twinlog_problems::{Context, Exit, Failure, counted};

use crate::commands::Args;
use crate::output::Output;

#[derive(clap::Args)]
pub(crate) struct CompletionsArgs {
    /// The shell that is to read the script
    shell: Shell,
}

#[derive(clap::Args)]
pub(crate) struct ManArgs {
    /// Where to write them, such as /usr/local/share/man/man1
    directory: PathBuf,
}

pub(super) fn completions(args: &CompletionsArgs, output: Output) -> Result<Exit, Failure> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Args::command(), "twinlog", &mut script);
    let script = String::from_utf8_lossy(&script);
    let result = json!({ "shell": args.shell.to_string(), "script": script });
    // A tab would be printed as its escape.
    output.conclude(Exit::Fine, &result, script.replace('\t', "    ").trim_end())
}

pub(super) fn man(ManArgs { directory }: &ManArgs, output: Output) -> Result<Exit, Failure> {
    fs::create_dir_all(directory).context("create", directory)?;
    let mut top = Args::command().disable_help_subcommand(true);
    let mut pages = Vec::new();
    top.build();
    write_pages(&top, directory, &mut pages)?;
    let count = counted(pages.len() as u64, "page", "pages");
    let text = format!("wrote {count} to {}", directory.display());
    output.conclude(Exit::Fine, &json!({ "pages": pages }), &text)
}

fn write_pages(
    command: &Command,
    directory: &Path,
    pages: &mut Vec<String>,
) -> Result<(), Failure> {
    let page = Man::new(command.clone()).source(concat!("twinlog ", env!("CARGO_PKG_VERSION")));
    let file = page
        .generate_to(directory)
        .context("write a page to", directory)?;
    pages.push(file.display().to_string());
    command
        .get_subcommands()
        .try_for_each(|inner| write_pages(inner, directory, pages))
}
