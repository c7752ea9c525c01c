//! tokio's timers, on the [`clock`] that leaves out the time for which the process was stopped.
//!
//! A timer that fires early by that clock is set again. Where waking early does no harm, use tokio's own `sleep`.
//! Dropping one of these futures drops only the work given to it.

use std::future::pending;
use std::pin::pin;
use std::time::{Duration, Instant};

use tokio::time::error::Elapsed;

use crate::clock;

/// Thirty years: as good as no limit, and short enough to add to an `Instant`.
const LONGEST: Duration = Duration::from_secs(30 * 365 * 86_400);

/// Gives `work` at most `limit`, from when the future is first polled.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Elapsed> {
    timeout_at(clock::now() + limit.min(LONGEST), work).await
}

/// Gives `work` until `deadline`.
pub async fn timeout_at<T>(deadline: Instant, work: impl Future<Output = T>) -> Result<T, Elapsed> {
    let mut work = pin!(work);
    loop {
        match tokio::time::timeout_at(clock::to_monotonic(deadline).into(), &mut work).await {
            Err(_) if clock::now() < deadline => {}
            outcome => return outcome,
        }
    }
}

/// Waits for `length`, from when the future is first polled.
pub async fn sleep(length: Duration) {
    let _ = timeout(length, pending::<()>()).await;
}

/// Waits until `deadline`.
pub async fn sleep_until(deadline: Instant) {
    let _ = timeout_at(deadline, pending::<()>()).await;
}
