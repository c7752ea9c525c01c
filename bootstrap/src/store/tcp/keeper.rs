//! The rendezvous port after start-up. It is the address that users know, so rank 0 goes on
//! answering `ringway status` there, until a rank comes that wants to meet.

use ringway_transport::Log;
use ringway_transport::control::Event;
use ringway_transport::gate::Gate;
use ringway_transport::handshake::Key;
use ringway_transport::reactor::{Reactor, Task};
use ringway_transport::status::{Desk, Visitor};

use super::{Hello, listen};
use crate::Rendezvous;

/// For rank 0, once the meeting has finished: listens again where it served the store, if that is
/// an address that the user gave and is still free. Requests for a report go to `post`.
pub fn keep_port(
    rendezvous: &Rendezvous,
    reactor: &Reactor,
    key: &Key,
    log: &Log,
    post: impl Fn(Event) + Send + 'static,
) -> Option<Task> {
    let &Rendezvous::Tcp { ref host, port } = rendezvous else { return None };
    let gate = listen(host, port).and_then(|bound| {
        let (key, log) = (key.clone(), log.clone());
        reactor.run(async move { Gate::<Visitor<Hello>>::new(vec![bound], key, log) })
    });
    let tell = |error: &_| log.info(format_args!("cannot keep port {port} for status: {error}"));
    let (mut gate, log) = (gate.inspect_err(tell).ok()?, log.clone());
    Some(reactor.spawn(async move {
        let mut desk = Desk::default();
        // The rank finds its connection closed, and dials again.
        while let Err(asker) = gate.next().await.into_rank() {
            desk.report(asker, &post);
        }
        drop(gate);
        log.info(format_args!("gave up port {port} to another rendezvous"));
        desk.close().await;
    }))
}
