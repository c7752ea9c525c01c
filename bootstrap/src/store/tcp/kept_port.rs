//! The rendezvous port after start-up.
//!
//! Users know this address, so rank 0 keeps answering `ringway status` and newcomers on it, and the ranks of any other
//! job that was given it. Only a process of this job can make rank 0 give it up, by coming for a second group.

use ringway_base::Log;
use ringway_control::acceptor::{Acceptor, Keyring};
use ringway_control::hello::ClientHello;
use ringway_control::key::Key;
use ringway_control::reactor::{Reactor, Task};
use ringway_control::router::Router;

use super::server::listen;
use crate::address::RendezvousAddress;

/// The keys of the process's own port, between the job's and the token, which may be no secret.
struct Keys {
    job: Key,
    router: Router,
    token: Key,
}

impl Keyring for Keys {
    fn keys(&self) -> Vec<Key> {
        [vec![self.job.clone()], self.router.keys(), vec![self.token.clone()]].concat()
    }
}

/// For rank 0, once the rendezvous has finished: listens again where it served the store, if that is
/// an address that the user gave and is still free. The connections go to `router`.
pub fn keep_port(
    rendezvous: &RendezvousAddress,
    reactor: &Reactor,
    (id, job): ([u8; 16], Key),
    token: Key,
    log: &Log,
    router: Router,
) -> Option<Task> {
    let &RendezvousAddress::Tcp { ref host, port } = rendezvous else { return None };
    let acceptor = listen(host, port).and_then(|bound| {
        let (keys, log) = (Keys { job: job.clone(), router: router.clone(), token }, log.clone());
        reactor.run(async move { Acceptor::new(vec![bound], keys, log) })
    });
    let report = |error: &_| log.info(format_args!("cannot keep port {port} for status: {error}"));
    let (mut acceptor, log) = (acceptor.inspect_err(report).ok()?, log.clone());
    Some(reactor.spawn(async move {
        loop {
            let arrival = acceptor.next().await;
            if matches!(arrival.hello, ClientHello::Claim(_)) && *arrival.session.key() == job {
                // The process dials again.
                break;
            }
            router.route(id, arrival);
        }
        drop(acceptor);
        log.info(format_args!("gave up port {port} to another rendezvous"));
    }))
}
