//! Data-parallel training for [burn](burn_core), over [`ringway`].
//!
//! Every rank builds the same model and trains it on its own share of each batch:
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::optim::{GradientsParams, SgdConfig};
//! use burn::tensor::{Device, Distribution, Tensor};
//! use ringway_burn::Replica;
//!
//! let device = Device::flex().autodiff();
//! let mut model = LinearConfig::new(4, 1).init(&device);
//! let mut optimizer = SgdConfig::new().init();
//!
//! let replica = Replica::from_env()?; // added
//! replica.broadcast(&mut model)?; // added
//! for _step in 0..10 {
//!     let inputs = Tensor::<2>::random([8, 4], Distribution::Default, &device); // this rank's share
//!     let loss = model.forward(inputs).square().mean();
//!     let mut gradients = GradientsParams::from_grads(loss.backward(), &model);
//!     replica.average_gradients(&model, &mut gradients)?; // added
//!     model = optimizer.step(0.1, model, gradients);
//! }
//! replica.check(&model)?; // added
//! # Ok::<(), ringway_burn::Error>(())
//! ```
//!
//! Start it with `ringway run --ranks 4 -- PROGRAM`, or with any launcher that ringway knows. Tensors
//! may be on any device: those on a GPU travel through host memory.
//!
//! # Features
//!
//! - `train` adds `Replica::strategy`, for burn's own training loop.
//! - `overlap` adds `Replica::backward`, which averages gradients while the backward pass runs.

mod gradients;
#[cfg(feature = "overlap")]
mod overlap;
mod replica;
mod tensor;
#[cfg(feature = "train")]
mod train;
mod walk;
mod weights;

pub use replica::Replica;
pub use ringway_replica::{Error, ErrorKind, Result, ringway};
