//! What a kWh costs and emits, as `[energy]` gives it.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Tariff {
    pub price_per_kwh: Option<f64>,
    pub currency: Option<String>,
    pub co2_g_per_kwh: Option<f64>,
    /// The whole facility's energy for each kWh that its computers use.
    pub pue: f64,
    /// Each GPU also pays for an equal part of its node's base load.
    pub includes_base_load: bool,
}

impl Tariff {
    /// Bills nothing.
    pub const NONE: Tariff = Tariff {
        price_per_kwh: None,
        currency: None,
        co2_g_per_kwh: None,
        pue: 1.0,
        includes_base_load: false,
    };

    pub fn has_rates(&self) -> bool {
        self.price_per_kwh.is_some() || self.co2_g_per_kwh.is_some()
    }
}

/// What a bill under it includes.
impl fmt::Display for Tariff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let energy = if self.includes_base_load {
            "the GPUs' energy and their share of their nodes' base load"
        } else {
            "the GPUs' energy only"
        };
        let mut rates = Vec::new();
        if let Some(price) = self.price_per_kwh {
            rates.push(with_currency(price, self.currency.as_deref()));
        }
        rates.extend(self.co2_g_per_kwh.map(|grams| format!("{grams} g of CO2")));
        let (pue, rates) = (self.pue, rates.join(" and "));
        write!(f, "{energy}, times a PUE of {pue}, at {rates} per kWh")
    }
}

pub fn with_currency(amount: impl fmt::Display, currency: Option<&str>) -> String {
    match currency {
        Some(currency) => format!("{amount} {currency}"),
        None => amount.to_string(),
    }
}
