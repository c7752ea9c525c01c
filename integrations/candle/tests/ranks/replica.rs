//! Data-parallel training of the awkward models.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{AdamW, BatchNormConfig, ModuleT, Optimizer, VarBuilder, VarMap};
use ringway_candle::{ErrorKind, Replica};

use crate::values;

const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

/// What `body` returns on each of `size` ranks, with buckets that most tensors overflow.
fn on_ranks<T: Send>(size: usize, body: impl Fn(Replica) -> T + Sync) -> Vec<T> {
    crate::on_threads(size, |group| body(Replica::new(group).with_bucket_bytes(16)))
}

fn full(value: usize, shape: &[usize], dtype: DType) -> Tensor {
    Tensor::full(value as f32, shape, &Device::Cpu).unwrap().to_dtype(dtype).unwrap()
}

fn add(vars: &VarMap, name: &str, tensor: &Tensor) -> Var {
    let var = Var::from_tensor(tensor).unwrap();
    vars.data().lock().unwrap().insert(name.to_owned(), var.clone());
    var
}

/// The gradients of `factor` times the sum of all the elements of `terms`.
fn gradients(terms: &[&Var], factor: usize) -> GradStore {
    let sums = terms.iter().map(|var| var.sum_all().unwrap().to_dtype(DType::F64).unwrap());
    let sum = sums.reduce(|a, b| (a + b).unwrap()).unwrap();
    (sum * factor as f64).unwrap().backward().unwrap()
}

#[test]
fn every_type_is_broadcast_and_checked() {
    let others = [DType::U8, DType::U32, DType::I16, DType::I32, DType::I64, DType::F8E4M3];
    on_ranks(2, |replica| {
        for dtype in FLOATS.into_iter().chain(others) {
            let vars = VarMap::new();
            let var = add(&vars, "w", &full(replica.rank() + 1, &[3, 7], dtype));
            add(&vars, "empty", &full(0, &[0, 2], dtype));
            assert_eq!(replica.check(&vars).unwrap_err().parameter(), Some("w"));
            replica.broadcast(&vars).unwrap();
            assert_eq!((var.dtype(), values(&var)), (dtype, vec![1.0; 21]));
            replica.check(&vars).unwrap();
        }
    });
}

#[test]
fn gradients_of_mixed_types_are_averaged() {
    on_ranks(4, |replica| {
        let vars = VarMap::new();
        let floats = FLOATS.map(|dtype| add(&vars, dtype.as_str(), &full(1, &[3, 7], dtype)));
        let scalar = add(&vars, "scalar", &full(1, &[], DType::F32));
        let integers = add(&vars, "integers", &full(1, &[2], DType::I64));
        let terms = Vec::from_iter(floats.iter().chain([&scalar]));
        let mut store = gradients(&terms, replica.rank());
        replica.average_gradients(&vars, &mut store).unwrap();
        for var in terms {
            let gradient = store.get(var).unwrap();
            assert_eq!((gradient.dtype(), gradient.dims()), (var.dtype(), var.dims()));
            assert_eq!(values(gradient), vec![1.5; var.elem_count()]);
        }
        assert!(store.get(&integers).is_none());
    });
}

#[test]
fn gradients_that_are_views_or_empty_are_averaged() {
    on_ranks(2, |replica| {
        let (vars, mut store) = (VarMap::new(), GradStore::default());
        let [turned, cut] = ["a", "b"].map(|name| add(&vars, name, &full(0, &[2, 2], DType::F32)));
        let empty = add(&vars, "empty", &full(0, &[0], DType::F64));
        if replica.rank() == 1 {
            let rows = Tensor::new(&[[0f32, 2.0], [4.0, 6.0], [8.0, 10.0]], &Device::Cpu).unwrap();
            store.insert(&cut, rows.narrow(0, 1, 2).unwrap());
            store.insert(&turned, rows.narrow(0, 0, 2).unwrap().t().unwrap());
            store.insert(&empty, full(0, &[0], DType::F64));
        }
        replica.average_gradients(&vars, &mut store).unwrap();
        assert_eq!(values(store.get(&turned).unwrap()), [0.0, 2.0, 1.0, 3.0]);
        assert_eq!(values(store.get(&cut).unwrap()), [2.0, 3.0, 4.0, 5.0]);
        assert_eq!(store.get(&empty).unwrap().dims(), [0]);
    });
}

#[test]
fn a_variable_that_no_rank_uses_escapes_weight_decay() {
    on_ranks(4, |replica| {
        let vars = VarMap::new();
        let [all, one, none] =
            ["all", "one", "none"].map(|name| add(&vars, name, &full(1, &[2], DType::F32)));
        let terms = if replica.rank() == 3 { vec![&all, &one] } else { vec![&all] };
        let mut store = gradients(&terms, 8);
        replica.average_gradients(&vars, &mut store).unwrap();
        assert_eq!(values(store.get(&one).unwrap()), [2.0; 2]);
        AdamW::new_lr(vars.all_vars(), 0.1).unwrap().step(&store).unwrap();
        assert!(values(&none) == [1.0; 2] && values(&one)[0] < 1.0);
        replica.check(&vars).unwrap();
    });
}

#[test]
fn a_tied_variable_counts_once_and_must_be_tied_everywhere() {
    on_ranks(3, |replica| {
        let vars = VarMap::new();
        let var = add(&vars, "embedding", &full(replica.rank(), &[5], DType::F32));
        let head = add(&vars, "head", &var);
        replica.broadcast(&vars).unwrap();
        let mut store = gradients(&[&var, &head], replica.rank());
        replica.average_gradients(&vars, &mut store).unwrap();
        assert_eq!(
            (values(&head), values(store.get(&head).unwrap())),
            (vec![0.0; 5], vec![2.0; 5])
        );

        if replica.rank() == 1 {
            add(&vars, "head", &full(0, &[5], DType::F32));
        }
        let error = replica.average_gradients(&vars, &mut store).unwrap_err();
        let found = (error.kind(), error.parameter(), error.ranks());
        assert_eq!(found, (ErrorKind::Structure, Some("head"), &[1][..]));
        assert!(candle_core::Error::from(error).to_string().contains("differ in `head`"));
    });
}

#[test]
fn running_statistics_are_broadcast_but_not_checked() {
    let means = on_ranks(2, |replica| {
        let vars = VarMap::new();
        let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
        let norm =
            candle_nn::batch_norm(1, BatchNormConfig::default(), builder.pp("norm")).unwrap();
        norm.forward_t(&full(replica.rank() + 1, &[4, 1], DType::F32), true).unwrap();
        replica.check(&vars).unwrap();
        let own = values(norm.running_mean());
        replica.broadcast(&vars).unwrap();
        (own, values(norm.running_mean()))
    });
    assert_ne!(means[0].0, means[1].0);
    assert_eq!(means[0].0, means[1].1);
}

#[test]
fn a_gradient_that_cannot_be_averaged_is_an_error() {
    let cases = [(DType::F32, DType::F64, "its gradient is"), (DType::F8E4M3, DType::F8E4M3, "f8")];
    for (dtype, gradient_dtype, text) in cases {
        on_ranks(2, |replica| {
            let (vars, mut store) = (VarMap::new(), GradStore::default());
            let var = add(&vars, "w", &full(1, &[2], dtype));
            if replica.rank() == 0 {
                store.insert(&var, full(1, &[2], gradient_dtype));
            }
            let error = replica.average_gradients(&vars, &mut store).unwrap_err().to_string();
            assert!(error.contains("`w`") && error.contains(text), "{error}");
        });
    }
}
