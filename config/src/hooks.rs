//! The programs that a switch runs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::document::{Fault, Key, Value};
use super::section::section;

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

section! { HookKeys, "under [hooks]": stop, start, fence, timeout }

impl Hooks {
    pub(super) fn read(keys: &HookKeys<'_>, base: &Path) -> Result<Self, Fault> {
        let program = |key: &Key<'_>| key.read(|value| Program::read(value, base));
        Ok(Self {
            stop: program(&keys.stop)?,
            start: program(&keys.start)?,
            fence: program(&keys.fence)?,
            timeout: keys.timeout.read(Value::interval)?.unwrap_or(TIMEOUT),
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
        let is_bare = !program.text()?.contains('/');
        Ok(Self {
            path: program.path(if is_bare { Path::new("") } else { base })?,
            arguments: arguments.iter().map(argument).collect::<Result<_, _>>()?,
        })
    }
}
