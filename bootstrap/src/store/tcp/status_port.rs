//! The rendezvous port after start-up. Users know this address, so rank 0 keeps answering `ringway status` on it,
//! until a rank connects for a new rendezvous.

use ringway_base::Log;
use ringway_control::acceptor::Acceptor;
use ringway_control::handshake::Key;
use ringway_control::plane::Event;
use ringway_control::reactor::{Reactor, Task};
use ringway_control::status::{ClientHello, StatusServer};

use super::protocol::Hello;
use super::server::listen;
use crate::address::RendezvousAddress;

/// For rank 0, once the rendezvous has finished: listens again where it served the store, if that is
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
    let report = |error: &_| log.info(format_args!("cannot keep port {port} for status: {error}"));
    let (mut acceptor, log) = (acceptor.inspect_err(report).ok()?, log.clone());
    Some(reactor.spawn(async move {
        let mut status = StatusServer::default();
        // When a rank connects, drop the connection and the port. The rank dials again.
        while let Err(client) = acceptor.next().await.into_rank() {
            status.report(client, &post);
        }
        drop(acceptor);
        log.info(format_args!("gave up port {port} to another rendezvous"));
        status.close().await;
    }))
}
