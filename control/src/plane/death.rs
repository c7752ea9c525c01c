//! Evidence that a rank's process has ended, as opposed to its network having failed.
//!
//! Only the process's own host can prove that, with a pidfd. From another host the best evidence is a connection that
//! ends in good order, since firewalls end connections with resets. But a kernel also resets a dead process's
//! connection if that has unread bytes. So each rank keeps a *sentinel*: a connection to another host that never
//! carries a byte.

use std::time::Duration;

use ringway_base::clock;
use ringway_base::timer::sleep;
use ringway_transport::socket::TcpSocket;
use ringway_transport::sys;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::AsyncReadExt;

use super::task::{Context, TaskEvent};
use crate::dial::{DialLimits, Dialler, Progress, Proven, Purpose};

const LIMITS: DialLimits = DialLimits::new(Duration::from_secs(3), Duration::from_secs(30));
/// The pause before a sentinel is dialled again. It doubles while dials fail or sentinels are soon reset.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Whether this rank's kernel can tell it when `peer` exits.
pub(super) fn can_prove(Dialler { me, roster, .. }: &Dialler, peer: u32) -> bool {
    let (ours, theirs) = (roster.member(*me), roster.member(peer));
    roster.are_local(*me, peer)
        && ours.pid_namespace.is_some()
        && ours.pid_namespace == theirs.pid_namespace
}

/// Reports the exit of a rank whose death this rank [can prove](can_prove). If another process has taken its id, or
/// the kernel has no pidfds, it reports nothing.
pub(super) async fn await_exit(context: Context, peer: u32) {
    let pid = context.dialler.roster.member(peer).pid.try_into().ok().and_then(Pid::from_raw);
    let has_exited = match pid.map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
        Some(Ok(pidfd)) => match sys::attach(pidfd) {
            Ok(pidfd) => pidfd.readable().await.is_ok(),
            Err(_) => false,
        },
        Some(Err(error)) => error == Errno::SRCH,
        None => false,
    };
    if has_exited {
        context.send(TaskEvent::Exited(peer)).await;
    }
}

/// Keeps a sentinel connection to `peer`.
pub(super) async fn keep_sentinel(context: Context, peer: u32) {
    let (dialler, mut pause) = (&context.dialler, FIRST_PAUSE);
    loop {
        let works = |way: &_| !dialler.is_down(peer, way);
        if let Some(way) = dialler.proven_candidates(peer).into_iter().find(works)
            && let Ok(proven) =
                dialler.dial(peer, Purpose::Sentinel, &way, LIMITS, &Progress::default()).await
        {
            let began = clock::now();
            watch_sentinel(context.clone(), proven).await;
            pause = if clock::since(began) > pause { FIRST_PAUSE } else { pause };
        }
        sleep(pause).await;
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
}

/// Waits for the end of a sentinel connection, and reports it if it is orderly.
pub(super) async fn watch_sentinel(context: Context, proven: Proven) {
    let mut socket = ResetOnDrop(proven.connection);
    if let Ok(0) = socket.0.read(&mut [0]).await {
        context.send(TaskEvent::SentinelClosed(proven.peer, proven.path)).await;
    }
}

/// A socket that ends in good order only if its process ends without dropping it.
struct ResetOnDrop(TcpSocket);

impl Drop for ResetOnDrop {
    fn drop(&mut self) {
        self.0.reset_on_close();
    }
}
