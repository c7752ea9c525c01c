//! The rendezvous port after start-up. Users know this address, so rank 0 keeps answering `ringway status` and
//! newcomers on it, until a rank connects for a new rendezvous.

use ringway_base::Log;
use ringway_control::acceptor::Acceptor;
use ringway_control::handshake::Key;
use ringway_control::hello::ClientHello;
use ringway_control::reactor::{Reactor, Task};
use ringway_control::router::Router;

use super::protocol::Hello;
use super::server::listen;
use crate::address::RendezvousAddress;

/// For rank 0, once the rendezvous has finished: listens again where it served the store, if that is
/// an address that the user gave and is still free. The connections go to `router`.
pub fn keep_port(
    rendezvous: &RendezvousAddress,
    reactor: &Reactor,
    key: &Key,
    log: &Log,
    router: Router,
) -> Option<Task> {
    let &RendezvousAddress::Tcp { ref host, port } = rendezvous else { return None };
    let acceptor = listen(host, port).and_then(|bound| {
        let (key, log) = (key.clone(), log.clone());
        reactor.run(async move { Acceptor::<ClientHello<Hello>>::new(vec![bound], key, log) })
    });
    let report = |error: &_| log.info(format_args!("cannot keep port {port} for status: {error}"));
    let (mut acceptor, log) = (acceptor.inspect_err(report).ok()?, log.clone());
    Some(reactor.spawn(async move {
        // When a rank connects, drop the connection and the port. The rank dials again.
        while let Err(arrival) = acceptor.next().await.into_rank() {
            router.route(*arrival);
        }
        drop(acceptor);
        log.info(format_args!("gave up port {port} to another rendezvous"));
    }))
}
