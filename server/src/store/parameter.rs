//! The values that a statement is given, in a form that either database takes.

use rusqlite::types::{Value, ValueRef};

pub type Parameters<'a> = &'a [&'a dyn Parameter];

pub trait Parameter {
    fn value(&self) -> ValueRef<'_>;
}

macro_rules! params {
    ($($value:expr),* $(,)?) => {
        &[$(&$value as &dyn $crate::store::parameter::Parameter),*]
    };
}
pub(super) use params;

macro_rules! whole_numbers {
    ($($number:ty),*) => {$(
        impl Parameter for $number {
            fn value(&self) -> ValueRef<'_> {
                ValueRef::Integer(i64::from(*self))
            }
        }
    )*};
}
whole_numbers!(bool, u32, i64);

impl Parameter for f64 {
    fn value(&self) -> ValueRef<'_> {
        ValueRef::Real(*self)
    }
}

impl Parameter for str {
    fn value(&self) -> ValueRef<'_> {
        self.into()
    }
}

impl Parameter for String {
    fn value(&self) -> ValueRef<'_> {
        self.as_str().into()
    }
}

impl Parameter for Value {
    fn value(&self) -> ValueRef<'_> {
        self.into()
    }
}

impl Parameter for ValueRef<'_> {
    fn value(&self) -> ValueRef<'_> {
        *self
    }
}

impl<T: Parameter> Parameter for Option<T> {
    fn value(&self) -> ValueRef<'_> {
        self.as_ref().map_or(ValueRef::Null, T::value)
    }
}

impl<T: Parameter + ?Sized> Parameter for &T {
    fn value(&self) -> ValueRef<'_> {
        T::value(self)
    }
}

/// For a statement whose number of parameters is known only when it is put together.
pub fn listed<T: Parameter>(values: &[T]) -> Vec<&dyn Parameter> {
    Vec::from_iter(values.iter().map(|value| value as &dyn Parameter))
}
