whynan_layer(tables
  SOURCES column.cc export_tables.cc rows.cc
  USES whynan_conversions whynan_report)
