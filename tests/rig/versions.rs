//! Runs a test on the oldest and on the newest major version of PostgreSQL that twinlog supports.

use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V15 = 15,
    V18 = 18,
}

impl Version {
    /// The folder that `TWINLOG_TEST_POSTGRES_15` or `TWINLOG_TEST_POSTGRES_18` names, or else Debian's.
    pub fn programs(self) -> PathBuf {
        let major = self as u8;
        let variable = format!("TWINLOG_TEST_POSTGRES_{major}");
        let folder = std::env::var_os(&variable).map_or_else(
            || PathBuf::from(format!("/usr/lib/postgresql/{major}/bin")),
            PathBuf::from,
        );
        assert!(
            folder.join("initdb").exists(),
            "PostgreSQL {major} is not in {}; set {variable}, or run the tests with tests/run",
            folder.display()
        );
        folder
    }
}

/// Makes the tests `NAME::on_15` and `NAME::on_18` of each function `NAME(Version)`.
#[macro_export]
macro_rules! on_each_version {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn on_15() {
                super::$name($crate::versions::Version::V15);
            }

            #[test]
            fn on_18() {
                super::$name($crate::versions::Version::V18);
            }
        }
    )+};
}
