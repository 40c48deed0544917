//! One connection to SQLite or to MariaDB, and the few places where their SQL differs.
//!
//! Statements are written once, with SQLite's numbered parameters and its types of value.

use std::cell::{Cell, RefCell};

use libpower::units::Timestamp;
use mysql::prelude::Queryable;
use rusqlite::types::{FromSql, ValueRef};
use rusqlite::{Connection, Params, params_from_iter};
use serde::de::DeserializeOwned;

use super::StoreError;
use super::parameter::Parameters;

pub enum Database {
    Sqlite(Connection),
    MariaDb {
        connection: RefCell<mysql::Conn>,
        is_in_transaction: Cell<bool>,
    },
}

pub enum Row<'a> {
    Sqlite(&'a rusqlite::Row<'a>),
    MariaDb(&'a mysql::Row),
}

impl Row<'_> {
    pub fn value(&self, column: usize) -> Result<ValueRef<'_>, StoreError> {
        Ok(match self {
            Row::Sqlite(row) => row.get_ref(column)?,
            Row::MariaDb(row) => match row.as_ref(column) {
                Some(mysql::Value::Int(number)) => ValueRef::Integer(*number),
                Some(mysql::Value::UInt(number)) => ValueRef::Integer(*number as i64),
                Some(mysql::Value::Double(number)) => ValueRef::Real(*number),
                Some(mysql::Value::Bytes(text)) => ValueRef::Text(text),
                _ => ValueRef::Null,
            },
        })
    }

    pub fn get<T: FromSql>(&self, column: usize) -> Result<T, StoreError> {
        Ok(T::column_result(self.value(column)?)?)
    }

    pub fn text(&self, column: usize) -> Result<&str, StoreError> {
        Ok(self.value(column)?.as_str()?)
    }

    pub fn time(&self, column: usize) -> Result<Timestamp, StoreError> {
        Ok(Timestamp(self.get::<i64>(column)? as u64))
    }

    pub fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T, StoreError> {
        Ok(serde_json::from_str(self.text(column)?)?)
    }
}

fn for_sqlite(parameters: Parameters) -> impl Params {
    params_from_iter(parameters.iter().map(|parameter| parameter.value()))
}

/// MariaDB's parameters have no numbers, so each use takes its own copy of the value.
fn for_mariadb(
    statement: &str,
    parameters: Parameters,
) -> Result<(String, Vec<mysql::Value>), StoreError> {
    let mut parts = statement.split('?');
    let mut text = parts.next().unwrap_or_default().to_owned();
    let mut values = Vec::new();
    for part in parts {
        let (digits, rest) = part.split_at(part.bytes().take_while(u8::is_ascii_digit).count());
        let number: usize = digits.parse().unwrap_or_default();
        let parameter = parameters.get(number.wrapping_sub(1));
        let value = parameter.ok_or(rusqlite::Error::InvalidQuery)?.value();
        values.push(match value {
            ValueRef::Null => mysql::Value::NULL,
            ValueRef::Integer(number) => mysql::Value::Int(number),
            ValueRef::Real(number) => mysql::Value::Double(number),
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => mysql::Value::Bytes(bytes.to_vec()),
        });
        text.extend(["?", rest]);
    }
    Ok((text, values))
}

impl Database {
    /// Gives the number of rows that it has changed.
    pub fn execute(&self, statement: &str, parameters: Parameters) -> Result<usize, StoreError> {
        match self {
            Database::Sqlite(sqlite) => Ok(sqlite
                .prepare_cached(statement)?
                .execute(for_sqlite(parameters))?),
            Database::MariaDb { connection, .. } => {
                let (statement, values) = for_mariadb(statement, parameters)?;
                let mut connection = connection.borrow_mut();
                connection.exec_drop(statement, values)?;
                Ok(connection.affected_rows() as usize)
            }
        }
    }

    /// Holds one row in memory at a time. `take` must not use this connection.
    pub fn scan(
        &self,
        query: &str,
        parameters: Parameters,
        mut take: impl FnMut(&Row) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        match self {
            Database::Sqlite(sqlite) => {
                let mut statement = sqlite.prepare_cached(query)?;
                let mut rows = statement.query(for_sqlite(parameters))?;
                while let Some(row) = rows.next()? {
                    take(&Row::Sqlite(row))?;
                }
            }
            Database::MariaDb { connection, .. } => {
                let (query, values) = for_mariadb(query, parameters)?;
                for row in connection.borrow_mut().exec_iter(query, values)? {
                    take(&Row::MariaDb(&row?))?;
                }
            }
        }
        Ok(())
    }

    pub fn rows<T>(
        &self,
        query: &str,
        parameters: Parameters,
        convert: impl Fn(&Row) -> Result<T, StoreError>,
    ) -> Result<Vec<T>, StoreError> {
        let mut all = Vec::new();
        self.scan(query, parameters, |row| convert(row).map(|it| all.push(it)))?;
        Ok(all)
    }

    /// Runs a query whose one column is JSON.
    pub fn select<T: DeserializeOwned>(
        &self,
        query: &str,
        parameters: Parameters,
    ) -> Result<Vec<T>, StoreError> {
        self.rows(query, parameters, |row| row.json(0))
    }

    /// Runs a query for one number. It is absent where there is no row, or that holds NULL.
    pub fn number(&self, query: &str, parameters: Parameters) -> Result<Option<i64>, StoreError> {
        Ok(self
            .rows(query, parameters, |row| row.get(0))?
            .pop()
            .flatten())
    }

    pub fn has_rows(&self, table: &str) -> Result<bool, StoreError> {
        Ok(self
            .number(&format!("SELECT 1 FROM {table} LIMIT 1"), &[])?
            .is_some())
    }

    pub fn is_in_transaction(&self) -> bool {
        match self {
            Database::Sqlite(sqlite) => !sqlite.is_autocommit(),
            Database::MariaDb {
                is_in_transaction, ..
            } => is_in_transaction.get(),
        }
    }

    /// Runs a statement that begins a transaction or ends one, in each database's words.
    fn control(&self, for_sqlite: &str, for_mariadb: &str, begins: bool) -> Result<(), StoreError> {
        let Database::MariaDb {
            connection,
            is_in_transaction,
        } = self
        else {
            return self.execute(for_sqlite, &[]).map(drop);
        };
        is_in_transaction.set(begins);
        Ok(connection.borrow_mut().query_drop(for_mariadb)?)
    }

    /// As [`Database::execute`], in a transaction that it begins if need be.
    pub fn write(&self, statement: &str, parameters: Parameters) -> Result<usize, StoreError> {
        if !self.is_in_transaction() {
            self.control("BEGIN IMMEDIATE", "START TRANSACTION", true)?;
        }
        self.execute(statement, parameters)
    }

    /// From here on, this connection sees the database as it is now.
    pub fn freeze(&self) -> Result<(), StoreError> {
        self.control("BEGIN", "START TRANSACTION WITH CONSISTENT SNAPSHOT", true)?;
        self.has_rows("ledger").map(drop)
    }

    pub fn commit(&self) -> Result<(), StoreError> {
        self.control("COMMIT", "COMMIT", false)
    }

    pub fn roll_back(&self) {
        // SQLite rolls back by itself after some errors, and then refuses this.
        self.control("ROLLBACK", "ROLLBACK", false).ok();
    }

    /// Goes between an INSERT and the assignments that apply where a row has this key already.
    pub fn or_update(&self, key: &str) -> String {
        match self {
            Database::Sqlite(_) => format!("ON CONFLICT ({key}) DO UPDATE SET"),
            Database::MariaDb { .. } => "ON DUPLICATE KEY UPDATE".to_owned(),
        }
    }

    /// Follows a table's name.
    pub fn by_index(&self, index: &str) -> String {
        match self {
            Database::Sqlite(_) => format!("INDEXED BY {index}"),
            Database::MariaDb { .. } => format!("FORCE INDEX ({index})"),
        }
    }

    /// The text or number at a path in a column of JSON. True and false are 1 and 0.
    pub fn field(&self, column: &str, path: &str) -> String {
        match self {
            Database::Sqlite(_) => format!("({column} ->> '$.{path}')"),
            Database::MariaDb { .. } => format!("json_value({column}, '$.{path}')"),
        }
    }
}
