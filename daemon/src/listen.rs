//! Opens the daemon's ports, whose addresses may come later in a boot than the daemon does.

use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::net::TcpListener;
use twinlog_problems::{Code, Failure};

use crate::Daemon;

const RETRY: Duration = Duration::from_millis(500);

/// A name that does not resolve is no error of the system's.
fn may_come(cause: &io::Error) -> bool {
    cause.kind() == ErrorKind::AddrNotAvailable || cause.raw_os_error().is_none()
}

/// What it returns gives the listener, as soon as there is one. At a first start the address must be there, since
/// that is how a wrong `--node` shows.
pub(crate) async fn listen(
    daemon: &Daemon,
    address: &str,
) -> Result<impl Future<Output = TcpListener> + use<>, Failure> {
    let name = daemon.local.name.clone();
    let address = address.to_owned();
    let mut bound = TcpListener::bind(&address).await;
    let explain = {
        let address = address.clone();
        move |cause: &io::Error| {
            format!(
                "cannot listen on {address}: {cause}; check that this machine is {name} (--node), \
                 that it has that address, and that the port is free"
            )
        }
    };
    if let Some(cause) =
        (bound.as_ref().err()).filter(|cause| !daemon.is_settled() || !may_come(cause))
    {
        return Err(Failure::failed(explain(cause)));
    }
    let alarm = daemon.problems.alarm(Code::NotListening);
    Ok(async move {
        loop {
            match bound {
                Ok(listener) => {
                    alarm.clear();
                    return listener;
                }
                Err(cause) => alarm.raise(format!("{}. It keeps trying", explain(&cause))),
            }
            tokio::time::sleep(RETRY).await;
            bound = TcpListener::bind(&address).await;
        }
    })
}
