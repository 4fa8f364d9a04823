//! Accepts connections from other nodes and hands each to its group.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::wire::{Connection, Hello, LinkError, Message, Purpose, Refusal};
use crate::{Cancel, Channel, Error, Group, Key, Node};

/// Bounds the descriptors that callers without the key can tie up.
const HANDSHAKES_AT_ONCE: usize = 64;
const ROLE_CHANGE: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Answers a command that was given on another node. It may block.
type CommandHandler = Arc<dyn Fn(Channel) + Send + Sync>;

/// The groups that a node runs in its present role.
#[derive(Clone)]
pub struct Served {
    pub groups: Vec<Group>,
    pub node: Arc<Node>,
}

/// Runs until it is dropped. `served` is empty between two roles.
pub async fn serve(
    listener: TcpListener,
    key: Key,
    served: watch::Receiver<Option<Served>>,
    commands: CommandHandler,
) {
    let handshakes = Arc::new(Semaphore::new(HANDSHAKES_AT_ONCE));
    while let Ok(permit) = Arc::clone(&handshakes).acquire_owned().await {
        let (socket, address) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        let key = key.clone();
        let served = served.clone();
        let commands = Arc::clone(&commands);
        tokio::spawn(async move {
            match answer(socket, permit, &key, served, commands).await {
                // A port probe, such as a monitor makes.
                Ok(()) | Err(Error::Link(LinkError::Closed)) => {}
                Err(Error::Link(LinkError::Io(error)))
                    if error.kind() == ErrorKind::ConnectionReset => {}
                Err(error) => tracing::warn!("refused a connection from {}: {error}", address.ip()),
            }
        });
    }
}

async fn answer(
    socket: TcpStream,
    handshake: OwnedSemaphorePermit,
    key: &Key,
    mut served: watch::Receiver<Option<Served>>,
    commands: CommandHandler,
) -> Result<(), Error> {
    let mut connection = Connection::accept(socket, key).await?;
    drop(handshake);
    let hello = match connection.receive().await? {
        Message::Hello(hello) => hello,
        Message::Command => {
            let channel = Channel::new(connection, Cancel::default(), None);
            tokio::task::spawn_blocking(move || commands(channel));
            return Ok(());
        }
        _ => return Err(LinkError::Unexpected.into()),
    };
    // A node that is changing its role is waited for, which is quicker than trying again.
    let is_due = |served: &Option<Served>| {
        served
            .as_ref()
            .is_some_and(|served| !hello.epoch.supersedes(&served.node.epoch))
    };
    let _ = tokio::time::timeout(ROLE_CHANGE, async {
        served.wait_for(is_due).await.map(drop)
    })
    .await;
    let Some(served) = served.borrow().clone() else {
        connection
            .finish(&Message::Failed("it has no role just now".into()))
            .await;
        return Ok(());
    };
    served
        .node
        .during(served.attend(hello, connection))
        .await
        .unwrap_or(Ok(()))
}

impl Served {
    async fn attend(&self, hello: Hello, connection: Connection) -> Result<(), Error> {
        let name = &self.node.name;
        let group = &hello.group;
        let epoch = &self.node.epoch;
        let refusal = match self.groups.iter().find(|found| found.name() == group) {
            Some(Group::Backup(backup)) if hello.purpose == Purpose::Remainder => {
                return backup.uplink.serve_remainder(&hello, connection).await;
            }
            _ if epoch.supersedes(&hello.epoch) || hello.epoch.supersedes(epoch) => {
                Refusal::OtherEpoch
            }
            Some(Group::Primary(primary)) => match primary.admit(&hello) {
                Ok(()) => return primary.attend(hello, connection).await,
                Err(refusal) => refusal,
            },
            Some(Group::Backup(backup)) if !backup.uplink.settings.followers.is_empty() => {
                backup.uplink.relay(hello, connection).await;
                return Ok(());
            }
            Some(Group::Backup(_)) => Refusal::Config(format!("{name} is not the primary")),
            None => Refusal::Config(format!("{name} does not carry a group named {group:?}")),
        };
        connection.finish(&Message::Refused(refusal.clone())).await;
        match refusal {
            Refusal::Config(_) => Err(LinkError::Refused(refusal).into()),
            // Already raised as a problem, which is logged once rather than at every attempt.
            Refusal::Diverged | Refusal::OtherEpoch => Ok(()),
        }
    }
}
