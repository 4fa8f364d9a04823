//! A real systemd, as the first process of namespaces of its own, with twinlog's package installed.
//!
//! It knows none of the host's units, and what it writes to `/etc`, `/usr` and `/var` stays in memory, also
//! through a loss of power. It shares the test's network, and the mounts in the scratch folder.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::mount::{UnmountFlags, unmount};

use crate::pair::Node;
use crate::process::{Outcome, Running, binary, command, sh, shell};
use crate::sandbox::Sandbox;
use crate::{until, until_true};

const BOOT: &str = r#"
mount -t tmpfs -o mode=755 tmpfs /run
for top in etc usr var; do
    mkdir -p $DISK/$top/{upper,work}
    mount -t overlay overlay -o lowerdir=/$top,upperdir=$DISK/$top/upper,workdir=$DISK/$top/work /$top
done
for hidden in /etc/systemd /{usr/,}lib/systemd/system{,-generators,-environment-generators} /usr/local/lib/systemd; do
    [ -d $hidden ] || continue
    stand_in=$DISK/hidden$(realpath $hidden)
    mkdir -p $stand_in
    mount --bind $stand_in $hidden
done
if [ ! -d /etc/systemd/system ]; then
    rm -rf /etc/twinlog /etc/default/twinlog* /etc/dpkg/dpkg.cfg.d /var/lib/dpkg/* /var/lib/twinlog-units
    mkdir -p /etc/systemd/system /var/lib/dpkg/{info,updates}
    for target in sysinit basic multi-user default; do
        printf '[Unit]\nDefaultDependencies=no\n' >/etc/systemd/system/$target.target
    done
    printf 'Wants=basic.target multi-user.target\n' >>/etc/systemd/system/default.target
fi
mount -o bind,ro /proc/sys /proc/sys
mount --bind $DISK/boot_id /proc/sys/kernel/random/boot_id
mount -t sysfs -o ro sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
[ ! -e /dev/console ] || mount --bind /dev/null /dev/console
container=twinlog-test exec /lib/systemd/systemd --system --log-target=null --show-status=no
"#;

pub struct Systemd {
    process: Option<Running>,
    /// Of systemd itself.
    pid: String,
    top: PathBuf,
    cgroup: PathBuf,
}

/// A file or folder of the repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

impl Systemd {
    pub fn boot(sandbox: &Sandbox) -> Self {
        assert!(
            Path::new("/lib/systemd/systemd").exists(),
            "the tests need systemd"
        );
        let top = sandbox.top().to_owned();
        let cgroups = sandbox.directory("cgroups");
        sh(
            &top,
            r#"mount --rbind "$PWD" "$PWD"; mount --make-shared "$PWD"; mount -t cgroup2 cgroup2 "$PWD/cgroups""#,
        );
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = own
            .lines()
            .find_map(|line| line.strip_prefix("0::/"))
            .expect("the tests need cgroup2");
        let cgroup = cgroups.join(own).join(top.file_name().unwrap());
        fs::create_dir(&cgroup).expect("the tests need to make a cgroup");
        sh(
            &top,
            "mkdir system; mount -t tmpfs tmpfs system; mount --make-private system",
        );
        let mut systemd = Self {
            process: None,
            pid: String::new(),
            top,
            cgroup,
        };
        systemd.power_on();
        Outcome::of(
            command(source("systemd/build-deb"))
                .arg(binary())
                .arg(&systemd.top),
        )
        .exits(0);
        systemd.install();
        systemd
    }

    /// The units that are enabled start.
    pub fn power_on(&mut self) {
        let enter = r#"cat /proc/sys/kernel/random/boot_id >"$DISK/boot_id"
            echo $$ >"$CGROUP/cgroup.procs"
            exec unshare --mount --propagation unchanged --pid --fork --kill-child --mount-proc --uts --cgroup bash -euc "$BOOT""#;
        let mut boot = shell(Path::new("/"), enter);
        boot.env("CGROUP", &self.cgroup)
            .env("DISK", self.top.join("system"))
            .env("BOOT", BOOT);
        let process = self.process.insert(Running::start(&mut boot));
        let children = format!("/proc/{0}/task/{0}/children", process.0.id());
        self.pid = until("systemd runs", || {
            assert_eq!(process.exited(), None, "systemd cannot start");
            let pid = fs::read_to_string(&children).ok()?.trim().to_owned();
            let is_systemd = fs::read_to_string(format!("/proc/{pid}/comm")).ok()? == "systemd\n";
            (is_systemd && fs::exists(format!("/proc/{pid}/root/run/systemd/private")).ok()?)
                .then_some(pid)
        });
        until_true("systemd answers", || {
            self.try_sh("systemctl is-active basic.target").code == Some(0)
        });
    }

    /// Every process dies, and the mounts on `node`'s directory go.
    pub fn power_off(&mut self, sandbox: &Sandbox, node: &Node) {
        self.kill();
        fs::create_dir(&self.cgroup).unwrap();
        while unmount(&node.tree, UnmountFlags::DETACH).is_ok() {}
        sandbox.reboot();
    }

    fn kill(&mut self) {
        self.process = None;
        // It can go once the kernel has killed all that was in it.
        until_true("systemd's processes have ended", || {
            let mut find = command("find");
            Outcome::of(find.arg(&self.cgroup).args(["-type", "d", "-delete"])).code == Some(0)
        });
    }

    /// Its list of packages is empty, which is quicker to read than the host's.
    #[track_caller]
    pub fn install(&self) {
        self.sh("dpkg --force-depends --force-unsafe-io -i twinlog_*.deb");
    }

    /// Runs a script among systemd's processes, in the scratch folder.
    pub fn try_sh(&self, script: &str) -> Outcome {
        let mut inside = command("nsenter");
        inside
            .args([
                "--target", &self.pid, "--mount", "--pid", "--uts", "--cgroup", "env", "--chdir",
            ])
            .arg(&self.top);
        Outcome::of(inside.args(["bash", "-euo", "pipefail", "-c", script]))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).exits(0).stdout.trim_end().to_owned()
    }

    /// Has `unit` run `node`'s daemon. Returns once that is ready.
    #[track_caller]
    pub fn start(&self, unit: &str, node: &Node) {
        let name = node.name;
        let config = node.config.display();
        let top = self.top.display();
        self.sh(&format!(
            "printf 'TWINLOG_NODE={name}\\nTWINLOG_CONFIG={config}\\n' >/etc/default/{unit}
            mkdir -p /etc/systemd/system/service.d
            printf '[Service]\\nStandardOutput=append:{top}/{name}.log\\n' >/etc/systemd/system/service.d/log.conf
            systemctl daemon-reload
            systemctl enable --now {unit}"
        ));
    }

    #[track_caller]
    pub fn property(&self, unit: &str, name: &str) -> String {
        self.sh(&format!("systemctl show --value -p {name} {unit}"))
    }

    /// Adds lines to the unit's `[Service]`.
    #[track_caller]
    pub fn amend(&self, unit: &str, lines: &str) {
        let folder = format!("/etc/systemd/system/{unit}.service.d");
        self.sh(&format!("mkdir -p {folder}; printf '[Service]\\n%s\\n' '{lines}' >{folder}/test.conf; systemctl daemon-reload"));
    }

    /// Returns the id of the process that got it.
    #[track_caller]
    pub fn signal(&self, unit: &str, signal: &str) -> String {
        self.sh(&format!("pid=$(systemctl show --value -p MainPID {unit}); [ $pid != 0 ]; kill -{signal} $pid; echo $pid"))
    }

    #[track_caller]
    pub fn until_replaced(&self, unit: &str, pid: &str) {
        until_true("another daemon runs", || {
            ![pid, "0"].contains(&&*self.property(unit, "MainPID"))
        });
    }

    #[track_caller]
    pub fn until_state(&self, unit: &str, state: &str) {
        until_true(&format!("{unit} is {state}"), || {
            self.property(unit, "ActiveState") == state
        });
    }
}

impl Drop for Systemd {
    fn drop(&mut self) {
        self.kill();
    }
}
