//! NVML's functions, by subject.

/// Exports functions under their C names. A body is a closure that gets that name, for faults.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) = |$call:pat_param| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            crate::client::pay_for(stringify!($name));
            let $call = stringify!($name);
            $body
        }
    )*};
}

mod clocks;
mod fields;
mod instances;
mod inventory;
mod mig;
mod power;
mod profiles;
