//! Accepts connections from other nodes and hands each to its group.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::wire::{Connection, LinkError, Message, Refusal};
use crate::{Channel, Error, Group, Halt, Node};

/// Bounds the descriptors that callers without the key can tie up.
const HANDSHAKES_AT_ONCE: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Answers a command that was given on another node. It may block.
pub type CommandHandler = Arc<dyn Fn(Channel) + Send + Sync>;

/// Runs until it is dropped.
pub async fn serve(
    listener: TcpListener,
    node: Arc<Node>,
    groups: Vec<Group>,
    commands: CommandHandler,
) {
    let groups: Arc<[Group]> = groups.into();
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
        let (node, groups, commands) = (
            Arc::clone(&node),
            Arc::clone(&groups),
            Arc::clone(&commands),
        );
        tokio::spawn(async move {
            match answer(socket, permit, &node, &groups, commands).await {
                // A port probe, such as a monitor makes.
                Ok(()) | Err(Error::Link(LinkError::Closed)) => {}
                Err(error) => tracing::warn!("refused a connection from {}: {error}", address.ip()),
            }
        });
    }
}

async fn answer(
    socket: TcpStream,
    handshake: OwnedSemaphorePermit,
    node: &Node,
    groups: &[Group],
    commands: CommandHandler,
) -> Result<(), Error> {
    let mut connection = Connection::accept(socket, &node.key).await?;
    drop(handshake);
    let hello = match connection.receive().await? {
        Message::Hello(hello) => hello,
        Message::Command => {
            let channel = Channel::new(connection, Halt::default(), None);
            tokio::task::spawn_blocking(move || commands(channel));
            return Ok(());
        }
        _ => return Err(LinkError::Unexpected.into()),
    };
    let (name, group) = (&node.name, &hello.group);
    let refusal = match groups.iter().find(|found| found.name() == group) {
        Some(Group::Primary(primary)) => match primary.admit(&hello) {
            Ok(()) => return primary.attend(hello, connection).await,
            Err(refusal) => refusal,
        },
        Some(Group::Backup(backup)) if !backup.settings.followers.is_empty() => {
            backup.relay(hello, connection).await;
            return Ok(());
        }
        Some(Group::Backup(_)) => Refusal::Config(format!("{name} is not the primary")),
        None => Refusal::Config(format!("{name} does not carry a group named {group:?}")),
    };
    connection.finish(&Message::Refused(refusal.clone())).await;
    match refusal {
        Refusal::Config(_) => Err(LinkError::Refused(refusal).into()),
        // Already raised as a problem, which is logged once rather than at every attempt.
        Refusal::Diverged => Ok(()),
    }
}
