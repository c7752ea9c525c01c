//! A mock of `libcuda.so.1`, so that the staging code runs unchanged where there is no GPU.
//!
//! It is built to make mistakes show:
//!
//! - A device address faults when the host touches it, and new device memory holds junk.
//! - Each stream is a thread. A copy moves its bytes at the end of the time that it takes.
//! - A call with no current context, the wrong one, or a stale handle fails.
//! - Pinning waits for all the work that is queued in its context, as the driver is allowed to.
//! - An error in queued work fails its context for good, as an illegal address does.
//!
//! A process gets the mock driver by having [`folder`] in `LD_LIBRARY_PATH`, and can then [`count`] what
//! was asked of it and [`inject`] failures. These variables are read at `cuInit`:
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `CUDA_MOCK_DEVICES` | how many GPUs there are | 2 |
//! | `CUDA_VISIBLE_DEVICES` | which of them are seen, by index | all |
//! | `CUDA_MOCK_MB_S` | the speed of copies in each direction, in 10⁶ bytes a second | 8000 |
//! | `CUDA_MOCK_LATENCY_US` | what each copy takes beyond that | 50 |

#![allow(unsafe_code, reason = "it exports a C interface")]
#![allow(non_snake_case, reason = "the names are the driver's")]

mod capture;
mod context;
mod control;
mod copy;
mod device;
mod event;
mod handles;
mod memory;
mod probes;
mod status;
mod stream;

pub use control::{count, fail_stream, folder, inject};
pub use probes::{Counter, Failure};
