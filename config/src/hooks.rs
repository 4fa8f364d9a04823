//! The programs that a switch runs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::document::{Fault, Table, Value};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Hooks {
    pub stop: Option<Program>,
    pub start: Option<Program>,
    pub fence: Option<Program>,
    pub timeout: Duration,
}

/// It is run as it stands, with no shell.
pub struct Program {
    /// A bare name is looked for in `PATH`.
    pub path: PathBuf,
    pub arguments: Vec<String>,
}

impl Hooks {
    pub(super) fn read(table: Option<&Table<'_>>, base: &Path) -> Result<Self, Fault> {
        let get = |key| table.and_then(|table| table.get(key));
        let program = |key| {
            get(key)
                .map(|value| Program::read(&value, base))
                .transpose()
        };
        Ok(Self {
            stop: program("stop")?,
            start: program("start")?,
            fence: program("fence")?,
            timeout: get("timeout").map_or(Ok(TIMEOUT), |value| value.interval())?,
        })
    }
}

impl Program {
    pub(super) fn read(value: &Value<'_>, base: &Path) -> Result<Self, Fault> {
        let form =
            "must be a program and its arguments, such as [\"systemctl\", \"stop\", \"shop\"]";
        let items = value.list().map_err(|_| value.fault(form))?;
        let (program, arguments) = items.split_first().ok_or_else(|| value.fault(form))?;
        let argument = |item: &Value<'_>| match item.text()? {
            text if text.contains('\0') => Err(item.fault("holds a NUL character; remove it")),
            text => Ok(text.to_owned()),
        };
        Ok(Self {
            path: program.path(if program.text()?.contains('/') {
                base
            } else {
                Path::new("")
            })?,
            arguments: arguments.iter().map(argument).collect::<Result<_, _>>()?,
        })
    }
}
