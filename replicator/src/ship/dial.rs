//! How a backup reaches the primary: through the backup that it follows, or else directly.

use twinlog_journal::Sequence;

use super::Uplink;
use crate::epochs::Tip;
use crate::wire::{Connection, Hello, LinkError, Message, Purpose, Refusal, Welcome};
use crate::{Error, Peer};

impl Uplink {
    /// The primary checks that this node is on its history. Also returns who has answered.
    pub(crate) async fn call(
        &self,
        purpose: Purpose,
    ) -> Result<(Connection, Welcome, &Peer), Error> {
        self.pass_on(self.hello(purpose)?).await
    }

    pub(super) fn hello(&self, purpose: Purpose) -> Result<Hello, Error> {
        Ok(Hello {
            node: self.node.name.clone(),
            group: self.settings.name.clone(),
            epoch: self.node.epoch.clone(),
            purpose,
            config_digest: self.node.config_digest,
            tip: self.tip()?,
            is_in_order: !self.lookahead.has_given_way(),
            copy_bytes_per_second: self.settings.copy_bytes_per_second,
        })
    }

    pub(super) async fn pass_on(
        &self,
        hello: Hello,
    ) -> Result<(Connection, Welcome, &Peer), Error> {
        let is_bypassed = self.link.borrow().fed_by.as_ref() == Some(&self.node.primary.name);
        self.reach(hello, is_bypassed).await
    }

    pub(super) async fn reach(
        &self,
        hello: Hello,
        skips_feeder: bool,
    ) -> Result<(Connection, Welcome, &Peer), Error> {
        let primary = &self.node.primary;
        if let Some(feeder) = self.settings.feeder.as_ref().filter(|_| !skips_feeder)
            && let Ok((connection, welcome)) = self.dial(feeder, hello.clone()).await
        {
            return Ok((connection, welcome, feeder));
        }
        let (connection, welcome) = self.dial(primary, hello).await?;
        Ok((connection, welcome, primary))
    }

    pub(super) async fn dial(
        &self,
        peer: &Peer,
        hello: Hello,
    ) -> Result<(Connection, Welcome), Error> {
        let mut connection = Connection::dial(&peer.address, &self.node.key).await?;
        connection.send(&Message::Hello(hello)).await?;
        match connection.receive().await? {
            Message::Welcome(welcome) => Ok((connection, welcome)),
            _ => Err(LinkError::Unexpected.into()),
        }
    }

    /// Entries of unknown origin cannot be shown to be the primary's.
    fn tip(&self) -> Result<Option<Tip>, Error> {
        let received = self.watermarks().received;
        match self.state.lock().history.tip(received) {
            None if received > Sequence::NONE => Err(LinkError::Refused(Refusal::Diverged).into()),
            tip => Ok(tip),
        }
    }
}
