//! The `[energy]` section: what goes into the bill.

use libpower::tariff::Tariff;
use libpower::text::quote;
use libpower::units::{Amount, Watts};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct EnergyConfig {
    #[serde(deserialize_with = "rate")]
    price_per_kwh: Option<f64>,
    #[serde(deserialize_with = "currency")]
    currency: Option<String>,
    #[serde(deserialize_with = "rate")]
    co2_g_per_kwh: Option<f64>,
    #[serde(deserialize_with = "pue")]
    pue: Option<f64>,
    include_base_load: bool,
    /// Of each node to which no topology or budget gives one.
    #[serde(deserialize_with = "watts")]
    pub base_load: Option<Watts>,
}

impl EnergyConfig {
    pub fn tariff(&self) -> Tariff {
        Tariff {
            price_per_kwh: self.price_per_kwh,
            currency: self.currency.clone(),
            co2_g_per_kwh: self.co2_g_per_kwh,
            pue: self.pue.unwrap_or(1.0),
            includes_base_load: self.include_base_load,
        }
    }
}

fn rate<'de, D: Deserializer<'de>>(value: D) -> Result<Option<f64>, D::Error> {
    match f64::deserialize(value) {
        Ok(rate) if rate.is_finite() && rate >= 0.0 => Ok(Some(rate)),
        _ => Err(Error::custom(
            "a rate per kWh is a number from 0 up, with a decimal point and without quotes or a unit, such as 0.25",
        )),
    }
}

fn pue<'de, D: Deserializer<'de>>(value: D) -> Result<Option<f64>, D::Error> {
    match f64::deserialize(value) {
        Ok(pue) if (1.0..=10.0).contains(&pue) => Ok(Some(pue)),
        _ => Err(Error::custom(
            "energy.pue is the facility's energy divided by its computers', so write a number \
             from 1 to 10, such as 1.3",
        )),
    }
}

fn currency<'de, D: Deserializer<'de>>(value: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(value)?;
    if (1..=16).contains(&text.chars().count()) && !text.contains(char::is_control) {
        return Ok(Some(text));
    }
    Err(Error::custom(format!(
        "energy.currency is {}; write a short name or sign, such as \"EUR\"",
        quote(&text)
    )))
}

fn watts<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Watts>, D::Error> {
    match Amount::deserialize(value) {
        Ok(Amount::Watts(watts)) => Ok(Some(watts)),
        _ => Err(Error::custom(
            "energy.base_load is what a node draws without its GPUs; write watts, such as \"1.5kW\"",
        )),
    }
}

#[cfg(test)]
mod tests {
    use crate::config::tests::parse;

    #[test]
    fn a_bad_rate_is_named_with_its_line_and_a_whole_number_is_one() {
        let tariff = parse("[energy]\nco2_g_per_kwh = 400")
            .unwrap()
            .energy
            .tariff();
        assert_eq!((tariff.co2_g_per_kwh, tariff.pue), (Some(400.0), 1.0));
        for (line, words) in [
            ("price_per_kwh = \"0,25\"", "decimal point"),
            ("price_per_kwh = -1", "from 0 up"),
            ("pue = 0.8", "from 1 to 10"),
            ("base_load = \"50%\"", "write watts"),
        ] {
            let error = parse(&format!("[energy]\n{line}")).unwrap_err();
            assert!(error.contains("line 2") && error.contains(words), "{error}");
        }
    }
}
