//! Data-parallel training and tensor parallelism for [candle](candle_core), over [`ringway`].
//!
//! In data-parallel training, every rank builds the same model and trains it on its own share of each batch:
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
//! use ringway_candle::Replica;
//!
//! let vars = VarMap::new();
//! let model = candle_nn::linear(4, 1, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
//! let mut optimizer = SGD::new(vars.all_vars(), 0.1)?;
//!
//! let replica = Replica::from_env()?; // added
//! replica.broadcast(&vars)?; // added
//! for _step in 0..10 {
//!     let inputs = Tensor::randn(0f32, 1.0, (8, 4), &Device::Cpu)?; // this rank's share
//!     let mut gradients = model.forward(&inputs)?.sqr()?.mean_all()?.backward()?;
//!     replica.average_gradients(&vars, &mut gradients)?; // added
//!     optimizer.step(&gradients)?;
//! }
//! replica.check(&vars)?; // added
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Start it with `ringway run --ranks 4 -- PROGRAM`, or with any launcher that ringway knows. Tensors
//! may be on any device: those on a GPU travel through host memory.
//!
//! To divide one model among the ranks, use the collectives of [`TensorGroup`].

mod error;
mod host;
mod replica;
mod tensor_group;
mod variables;

pub use error::{Error, Result};
pub use replica::Replica;
pub use ringway_replica::{ErrorKind, ringway};
pub use tensor_group::TensorGroup;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/tensor-parallel.md")]
struct Guide;
