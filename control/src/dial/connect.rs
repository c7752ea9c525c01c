//! Opening a TCP connection along one candidate path.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ringway_base::clock;
use ringway_base::timer::{sleep_until, timeout, timeout_at};
use ringway_transport::interface::Endpoint;
use ringway_transport::socket::{Source, TcpSocket};

use super::{DialLimits, Dialler};
use crate::path::{Candidate, DialError};

/// A hedged connection starts another socket this often, so that it never waits out TCP's back-off of a second or
/// more. The first few come sooner, since a lost packet is likelier than an outage.
const HEDGE_AFTER: Duration = Duration::from_millis(250);
const FIRST_HEDGES_AFTER: Duration = Duration::from_millis(100);
const FIRST_HEDGES: u32 = 5;
/// How long each further socket has. The first socket has the whole limit, for the sake of long round trips.
const HEDGE_TIMEOUT: Duration = Duration::from_millis(500);

impl Dialler {
    /// Connects, with no handshake.
    pub(crate) async fn connect(
        &self,
        peer: u32,
        candidate: &Candidate,
        limits: DialLimits,
    ) -> Result<TcpSocket, DialError> {
        let (near, target) = (self.near(candidate), candidate.target);
        if near.is_none() && !self.is_local(peer) {
            return Err(DialError::NoRoute);
        }
        if near.is_some_and(|near| near.ip == target.ip()) {
            return Err(DialError::OwnAddress);
        }
        let try_once = |limit| timeout(limit, open(near, candidate, limits.mss_bytes));
        let hedged = async {
            let mut sockets = FuturesUnordered::from_iter([try_once(Duration::MAX)]);
            let (mut hedges, mut next) = (0, clock::now() + FIRST_HEDGES_AFTER);
            loop {
                tokio::select! {
                    biased;
                    Some(finished) = sockets.next() => if let Ok(outcome) = finished {
                        return outcome;
                    },
                    () = sleep_until(next), if limits.hedged && near.is_some() => {
                        sockets.push(try_once(HEDGE_TIMEOUT));
                        hedges += 1;
                        next = clock::now() + if hedges < FIRST_HEDGES { FIRST_HEDGES_AFTER } else { HEDGE_AFTER };
                    }
                }
            }
        };
        let outcome = timeout_at(clock::now() + limits.connect, hedged).await;
        outcome.map_err(|_| DialError::NoReply)?.map_err(DialError::from_connect)
    }

    /// The endpoint that `candidate` leaves from.
    pub(crate) fn near(&self, candidate: &Candidate) -> Option<&Endpoint> {
        candidate.from.map(|from| &self.endpoints()[from])
    }
}

async fn open(
    near: Option<&Endpoint>,
    &Candidate { target, is_untied, .. }: &Candidate,
    mss_bytes: Option<u32>,
) -> io::Result<TcpSocket> {
    let Some(near) = near else { return TcpSocket::open(target, None).await };
    let device = near.device().filter(|_| !(is_untied && near.may_untie()));
    let from = |ip| Some(Source { device, address: SocketAddr::new(ip, 0), mss_bytes });
    match TcpSocket::open(target, from(near.ip)).await {
        // The interface has lost the address that was published, and may have been given another.
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
            let any: IpAddr = if target.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            TcpSocket::open(target, from(any)).await
        }
        outcome => outcome,
    }
}
