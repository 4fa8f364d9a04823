use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use twinlog_journal::Sequence;

use super::*;
use crate::transactions::Route;
use crate::{Alarm, AwaitSpan, Channel, DeleteGuard, ObjectName, Spilled};

#[derive(Default)]
struct Server {
    restarts: AtomicU32,
    commits: AtomicU32,
}

/// It ends when the server restarts. As a store, it is the connection that the recovery has made.
struct Connection {
    server: Arc<Server>,
    restarts: u32,
}

impl Connection {
    fn open(server: &Arc<Server>) -> Self {
        Self {
            server: Arc::clone(server),
            restarts: server.restarts.load(Relaxed),
        }
    }

    fn check(&self) -> Result<(), Error> {
        if self.restarts == self.server.restarts.load(Relaxed) {
            Ok(())
        } else {
            Err(Error::Unavailable("the server has restarted".into()))
        }
    }
}

impl Session for Connection {
    fn id(&self) -> SessionId {
        SessionId(1)
    }

    fn apply(&mut self, _: &[Item]) -> Result<(), Error> {
        self.check()
    }

    fn commit(&mut self, _: &Record, _: bool) -> Result<(), Error> {
        self.check()?;
        self.server.commits.fetch_add(1, Relaxed);
        Ok(())
    }
}

impl CycleStore for Connection {
    fn session(&self) -> Result<Box<dyn Session>, Error> {
        Ok(Box::new(Self::open(&self.server)))
    }

    fn blockers(&mut self, _: &[SessionId]) -> Result<Vec<SessionId>, Error> {
        self.check().map(|()| Vec::new())
    }

    fn recover(&mut self) -> Result<Vec<Record>, Error> {
        unreachable!()
    }
    fn route(&self, _: ObjectId, _: &[u8]) -> Route {
        unreachable!()
    }
    fn revise(&mut self) {
        unreachable!()
    }
    fn ignores(&self, _: ObjectId) -> bool {
        unreachable!()
    }
    fn members(&self) -> Vec<(ObjectId, ObjectName)> {
        unreachable!()
    }
    fn name(&self, _: ObjectId) -> Option<ObjectName> {
        unreachable!()
    }
    fn members_as_of(&self) -> Sequence {
        unreachable!()
    }
    fn set_member(&mut self, _: ObjectId, _: bool, _: Sequence) -> Result<(), Error> {
        unreachable!()
    }
    fn new_ids(&self, _: &[u8]) -> Result<Vec<(ObjectId, ObjectId)>, Error> {
        unreachable!()
    }
    fn renumber(&mut self, _: &[u8], _: &Record) -> Result<(), Error> {
        unreachable!()
    }
    fn catch_up(&mut self, _: ObjectId, _: Vec<Spilled>) -> Result<(), Error> {
        unreachable!()
    }
    fn fetch(
        &mut self,
        _: &mut Channel,
        _: &Alarm,
        _: DeleteGuard,
        _: AwaitSpan<'_>,
    ) -> Result<(), Error> {
        unreachable!()
    }
}

#[test]
fn a_restart_that_only_an_open_cycle_has_met_lets_no_new_session_commit() {
    let server = Arc::<Server>::default();
    let mut store = Connection::open(&server);
    let mut pool = SessionPool::new(1, 10);
    let mut round = |cycle: Option<CycleId>| {
        let item = Item {
            object: ObjectId(1),
            payload: Box::default(),
            savepoint: None,
            route: Route::Ordered,
        };
        let commit = cycle.is_none().then(|| Record::after(Sequence(1)));
        let job = Job {
            cycle,
            items: vec![item],
            commit,
            durable: false,
        };
        pool.start(&mut store, vec![job])?;
        pool.finish(&mut store)
    };
    round(None).unwrap();
    server.restarts.fetch_add(1, Relaxed);

    let events = round(Some(CycleId(7))).unwrap();
    assert!(matches!(events[..], [Event::Failed(CycleId(7), _)]));
    assert!(matches!(round(None), Err(Error::Unavailable(_))));
    assert_eq!(server.commits.load(Relaxed), 1);
}
