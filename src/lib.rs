//! Collective communication for CPU-side groups, on clusters with mixed networks.
//!
//! Each process of a job is a *rank*. The ranks form a [`Group`], and then all make the same calls
//! on it in the same order:
//!
//! ```
//! use ringway::{Group, Op};
//!
//! let world = Group::from_env()?; // a group of one when there is no launcher
//! let mut weights = vec![0.5f32; 1000];
//! world.broadcast(&mut weights, 0)?;
//!
//! let mut gradients = vec![world.rank() as f32; 1000];
//! world.all_reduce(&mut gradients, Op::Avg)?;
//! world.close()?;
//! # Ok::<(), ringway::Error>(())
//! ```
//!
//! Start four ranks on one host with `ringway run --ranks 4 -- PROGRAM`, or get them as threads of
//! one process from [`Group::local`].
//!
//! # Promises
//!
//! - A call returns the right result or an [`Error`] that names the rank and the cause. It does not
//!   outlast its deadline.
//! - After an allreduce all ranks hold the same bits. The same inputs and
//!   [layout](Group::layout_fingerprint) give the same bits on every run.
//! - A group that has failed stays failed, with the first cause.
//! - What a returned call sent survives dropping the group and exiting.
//! - Nothing is read, started or opened until a group or an [`Endpoint`] is asked for.

mod background;
mod buffers;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod command;
mod config;
mod counters;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "doctor")]
pub mod doctor;
mod driver;
mod element;
mod endpoint;
mod error;
mod group;
mod handle;
mod member;
mod node;
mod op;
mod reduction;
mod registered;
mod settings;

pub use buffers::{Buffers, Joined, OutOfPlace, Source, Target, Uneven};
/// The traits that make a type [`Plain`], and their derive macros.
pub use bytemuck;
pub use config::{Algorithm, Config, Encryption, Transport};
pub use counters::{Counters, LinkCounters, RailCounters, RailState};
pub use element::{Element, Plain};
pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind, Result};
pub use group::{Busy, Group, Grown, Pending, Scope, Scoped, Shrunk, Start, Survivor};
/// The crate of [`f16`](struct@f16) and [`bf16`].
pub use half;
pub use half::{bf16, f16};
pub use handle::Handle;
pub use member::Member;
pub use op::Op;
pub use reduction::{Custom, Reduction, ScaledSum};
pub use registered::Registered;
#[doc(inline)]
pub use ringway_bootstrap::Store;
#[doc(inline)]
pub use ringway_collectives::ByteFormat;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/operations.md")]
struct Operations;

#[cfg(doctest)]
#[doc = include_str!("../docs/failures.md")]
struct Failures;

#[cfg(doctest)]
#[doc = include_str!("../docs/elastic.md")]
struct Elastic;

#[cfg(all(doctest, feature = "cuda"))]
#[doc = include_str!("../docs/cuda.md")]
struct Gpus;

#[cfg(doctest)]
#[doc = include_str!("../docs/verbs.md")]
struct Verbs;
