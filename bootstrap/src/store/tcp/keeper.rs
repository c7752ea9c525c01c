//! The rendezvous port after start-up. It is the address that users know, so rank 0 goes on
//! answering `ringway status` there, until a rank comes that wants to meet.

use ringway_base::Log;
use ringway_control::acceptor::Acceptor;
use ringway_control::handshake::Key;
use ringway_control::plane::Event;
use ringway_control::reactor::{Reactor, Task};
use ringway_control::status::{ClientHello, StatusServer};

use super::{Hello, listen};
use crate::RendezvousAddress;

/// For rank 0, once the meeting has finished: listens again where it served the store, if that is
/// an address that the user gave and is still free. Requests for a report go to `post`.
pub fn keep_port(
    rendezvous: &RendezvousAddress,
    reactor: &Reactor,
    key: &Key,
    log: &Log,
    post: impl Fn(Event) + Send + 'static,
) -> Option<Task> {
    let &RendezvousAddress::Tcp { ref host, port } = rendezvous else { return None };
    let acceptor = listen(host, port).and_then(|bound| {
        let (key, log) = (key.clone(), log.clone());
        reactor.run(async move { Acceptor::<ClientHello<Hello>>::new(vec![bound], key, log) })
    });
    let tell = |error: &_| log.info(format_args!("cannot keep port {port} for status: {error}"));
    let (mut acceptor, log) = (acceptor.inspect_err(tell).ok()?, log.clone());
    Some(reactor.spawn(async move {
        let mut desk = StatusServer::default();
        // The rank finds its connection closed, and dials again.
        while let Err(asker) = acceptor.next().await.into_rank() {
            desk.report(asker, &post);
        }
        drop(acceptor);
        log.info(format_args!("gave up port {port} to another rendezvous"));
        desk.close().await;
    }))
}
