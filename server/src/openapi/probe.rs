//! Asks a type's `Deserialize` what it wants at one place of its JSON, and whether it takes a value there.
//!
//! A probe leads the deserialization straight to that place and ends it there with an error. So no
//! value is ever built around the place, and types that check their content cannot stop it.

use std::any::type_name;
use std::cell::Cell;
use std::marker::PhantomData;

use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};
use serde_json::Error;

/// One step into a value. Texts that are not names are JSON.
#[derive(Clone, Debug)]
pub enum Step {
    Field(&'static str),
    Variant(&'static str),
    /// Into an option.
    Some,
    /// Into a list or tuple, past these items.
    Item(Vec<String>),
    Key,
    /// Into a map, past this key.
    Entry(String),
}

/// What a type asks for. A name is the Rust type's whole path.
#[derive(Clone, Copy, Debug)]
pub enum Wish {
    Nothing,
    Flag,
    Integer {
        min: i64,
        max: u64,
    },
    Number,
    Text,
    Option,
    List,
    Tuple(usize),
    Map,
    Struct(Option<&'static str>, &'static [&'static str]),
    Enum(&'static str, &'static [&'static str]),
    UnitVariant,
    /// It decides by what it is given, so only trials tell.
    Anything(&'static str),
}

pub enum Finding {
    Wish(Wish),
    Verdict(Result<(), Error>),
}

/// Goes to `place` in a `T`. With `trial`, it offers that JSON there; without, it notes the wish.
pub fn run<T: DeserializeOwned>(place: &[Step], trial: Option<&str>) -> Option<Finding> {
    let finding = Cell::new(None);
    let probe = Probe {
        rest: place,
        trial,
        finding: &finding,
        type_name: "",
    };
    probe.enter(PhantomData::<T>).ok();
    finding.take()
}

#[derive(Clone, Copy)]
struct Probe<'a> {
    rest: &'a [Step],
    trial: Option<&'a str>,
    finding: &'a Cell<Option<Finding>>,
    /// Of the type that was last entered.
    type_name: &'static str,
}

fn json(text: &str) -> serde_json::Deserializer<serde_json::de::SliceRead<'_>> {
    serde_json::Deserializer::from_slice(text.as_bytes())
}

impl<'a> Probe<'a> {
    fn end(self, finding: Finding) -> Error {
        self.finding.set(Some(finding));
        de::Error::custom("the probe has ended")
    }

    fn note<T>(self, wish: Wish) -> Result<T, Error> {
        Err(self.end(Finding::Wish(wish)))
    }

    fn next(self) -> Option<(&'a Step, Probe<'a>)> {
        let (step, rest) = self.rest.split_first()?;
        Some((step, Probe { rest, ..self }))
    }

    fn enter<S: DeserializeSeed<'a>>(self, seed: S) -> Result<S::Value, Error> {
        match self.trial.filter(|_| self.rest.is_empty()) {
            Some(trial) => {
                let verdict = seed.deserialize(&mut json(trial)).map(drop);
                Err(self.end(Finding::Verdict(verdict)))
            }
            None => seed.deserialize(Probe {
                type_name: type_name::<S::Value>(),
                ..self
            }),
        }
    }

    fn sequence<V: Visitor<'a>>(self, wish: Wish, visitor: V) -> Result<V::Value, Error> {
        match self.next() {
            Some((Step::Item(before), inner)) => visitor.visit_seq(Items(before.iter(), inner)),
            _ => self.note(wish),
        }
    }

    fn object<V: Visitor<'a>>(self, wish: Wish, visitor: V) -> Result<V::Value, Error> {
        match self.next() {
            Some((step, inner)) => visitor.visit_map(Member(step, inner)),
            None => self.note(wish),
        }
    }
}

macro_rules! wishes {
    ($($method:ident)+ => $wish:expr) => {$(
        fn $method<V: Visitor<'a>>(self, _: V) -> Result<V::Value, Error> {
            self.note($wish)
        }
    )+};
    ($($method:ident: $type:ty),+) => {$(
        wishes!($method => Wish::Integer { min: <$type>::MIN as i64, max: <$type>::MAX as u64 });
    )+};
}

impl<'a> Deserializer<'a> for Probe<'a> {
    type Error = Error;

    wishes!(deserialize_unit => Wish::Nothing);
    wishes!(deserialize_bool => Wish::Flag);
    wishes!(deserialize_f32 deserialize_f64 => Wish::Number);
    wishes!(deserialize_char deserialize_str deserialize_string => Wish::Text);
    wishes!(deserialize_u8: u8, deserialize_u16: u16, deserialize_u32: u32, deserialize_u64: u64);
    wishes!(deserialize_i8: i8, deserialize_i16: i16, deserialize_i32: i32, deserialize_i64: i64);

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>> bytes byte_buf unit_struct tuple_struct identifier ignored_any
    }

    fn deserialize_any<V: Visitor<'a>>(self, _: V) -> Result<V::Value, Error> {
        self.note(Wish::Anything(self.type_name))
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        let Some((_, inner)) = self.next() else {
            return self.note(Wish::Option);
        };
        let content = type_name::<V::Value>().split_once('<');
        let type_name = content.and_then(|(_, rest)| rest.strip_suffix('>'));
        visitor.visit_some(Probe {
            type_name: type_name.unwrap_or_default(),
            ..inner
        })
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.sequence(Wish::List, visitor)
    }

    fn deserialize_tuple<V: Visitor<'a>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.sequence(Wish::Tuple(length), visitor)
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.object(Wish::Map, visitor)
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.object(Wish::Struct(Some(type_name::<V::Value>()), fields), visitor)
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.next() {
            Some((Step::Variant(name), inner)) => visitor.visit_enum(Variant(name, inner)),
            _ => self.note(Wish::Enum(type_name::<V::Value>(), variants)),
        }
    }
}

struct Items<'a>(std::slice::Iter<'a, String>, Probe<'a>);

impl<'a> de::SeqAccess<'a> for Items<'a> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        match self.0.next() {
            Some(earlier) => seed.deserialize(&mut json(earlier)).map(Some),
            None => self.1.enter(seed).map(Some),
        }
    }
}

/// A struct's or map's only member.
struct Member<'a>(&'a Step, Probe<'a>);

impl<'a> de::MapAccess<'a> for Member<'a> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let key = match self.0 {
            Step::Field(name) => seed.deserialize(name.into_deserializer()),
            Step::Entry(key) => seed.deserialize(&mut json(key)),
            _ => self.1.enter(seed),
        };
        key.map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.1.enter(seed)
    }
}

struct Variant<'a>(&'static str, Probe<'a>);

impl<'a> de::EnumAccess<'a> for Variant<'a> {
    type Error = Error;
    type Variant = Probe<'a>;

    fn variant_seed<S: DeserializeSeed<'a>>(self, seed: S) -> Result<(S::Value, Probe<'a>), Error> {
        let name = IntoDeserializer::<Error>::into_deserializer(self.0);
        Ok((seed.deserialize(name)?, self.1))
    }
}

impl<'a> de::VariantAccess<'a> for Probe<'a> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.note(Wish::UnitVariant)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'a>>(self, seed: S) -> Result<S::Value, Error> {
        self.enter(seed)
    }

    fn tuple_variant<V: Visitor<'a>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.sequence(Wish::Tuple(length), visitor)
    }

    fn struct_variant<V: Visitor<'a>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.object(Wish::Struct(None, fields), visitor)
    }
}
