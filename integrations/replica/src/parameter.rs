//! The description of a parameter.

/// The name, shape and type of one of a model's tensors. All ranks must describe the same ones.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub(crate) name: String,
    shape: Vec<usize>,
    element: Element,
    pub(crate) checked: bool,
}

/// The types whose gradients can be averaged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Float {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
}

#[derive(Clone, Debug)]
enum Element {
    Float(Float),
    Opaque { type_name: String, bytes: usize },
}

impl Parameter {
    /// A parameter that may have a gradient.
    pub fn float(name: impl Into<String>, shape: impl Into<Vec<usize>>, float: Float) -> Self {
        let element = Element::Float(float);
        Self { name: name.into(), shape: shape.into(), element, checked: true }
    }

    /// A parameter of any other type, such as integers or quantised weights, that takes `bytes` in
    /// all. It is broadcast and checked, and has no gradient.
    pub fn opaque(
        name: impl Into<String>,
        shape: impl Into<Vec<usize>>,
        type_name: impl Into<String>,
        bytes: usize,
    ) -> Self {
        let element = Element::Opaque { type_name: type_name.into(), bytes };
        Self { name: name.into(), shape: shape.into(), element, checked: true }
    }

    /// Says whether [`check`](crate::Replica::check) compares its values, as it does by default. Turn
    /// that off for state that each rank updates from its own data, such as running statistics.
    #[must_use]
    pub fn with_check(self, checked: bool) -> Self {
        Self { checked, ..self }
    }

    pub(crate) fn float_type(&self) -> Option<Float> {
        match self.element {
            Element::Float(float) => Some(float),
            Element::Opaque { .. } => None,
        }
    }

    /// `None` if no memory could hold it.
    pub(crate) fn bytes(&self) -> Option<usize> {
        let bytes = match self.element {
            Element::Float(float) => {
                self.shape.iter().try_fold(float.bytes(), |bytes, &len| bytes.checked_mul(len))?
            }
            Element::Opaque { bytes, .. } => bytes,
        };
        isize::try_from(bytes).is_ok().then_some(bytes)
    }

    /// All that ranks must agree on, beside the name.
    pub(crate) fn form(&self) -> String {
        let (shape, note) = (&self.shape, if self.checked { "" } else { ", unchecked" });
        match &self.element {
            Element::Float(float) => format!("{} {shape:?}{note}", float.name()),
            Element::Opaque { type_name, bytes } => {
                format!("{type_name} {shape:?} in {bytes} bytes{note}")
            }
        }
    }
}

impl Float {
    fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
        }
    }
}
