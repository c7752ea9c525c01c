//! Evidence that a rank's process has ended, as opposed to its network having failed.
//!
//! Only the process's own host can prove that, with a pidfd. From another host the best evidence is a connection that
//! ends in good order, since firewalls end connections with resets. But a kernel also resets a dead process's
//! connection if that has unread bytes. So each rank keeps a *sentinel*: a connection to another host that never
//! carries a byte.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ringway_base::timer::sleep;
use ringway_base::{RankSet, clock};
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
    roster.process_table(*me).is_some_and(|ours| Some(ours) == roster.process_table(peer))
}

/// Reports the exit of a rank whose death this rank [can prove](can_prove). If another process has taken its id, or
/// the kernel has no pidfds, it reports nothing.
pub(super) async fn await_exit(context: Context, peer: u32) {
    let has_exited = match open_process(&context.dialler, peer) {
        Ok(pidfd) => match sys::attach(pidfd) {
            Ok(pidfd) => pidfd.readable().await.is_ok(),
            Err(_) => false,
        },
        Err(error) => error == Errno::SRCH,
    };
    if has_exited {
        context.send(TaskEvent::Exited(peer)).await;
    }
}

/// The ranks that have exited by now, of those whose death this rank [can prove](can_prove).
pub(super) fn find_exits(dialler: &Dialler) -> RankSet {
    let has_exited = |&peer: &u32| match open_process(dialler, peer) {
        Ok(pidfd) => {
            poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
        }
        Err(error) => error == Errno::SRCH,
    };
    (0..dialler.roster.size()).filter(|&peer| can_prove(dialler, peer)).filter(has_exited).collect()
}

fn open_process(dialler: &Dialler, rank: u32) -> Result<OwnedFd, Errno> {
    let pid = dialler.roster.member(rank).pid.try_into().ok().and_then(Pid::from_raw);
    pidfd_open(pid.ok_or(Errno::INVAL)?, PidfdFlags::empty())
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
    let mut socket = ResetOnDrop(proven.connection.into_plain());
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
