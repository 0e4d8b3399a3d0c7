// Multinomial or Dirichlet-multinomial counts, with a correlated intercept for each log odds.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_MATRIX(y);
  DATA_MATRIX(x);
  DATA_IVECTOR(group);
  PARAMETER_MATRIX(coef);
  PARAMETER_VECTOR(log_sd);
  PARAMETER_VECTOR(shares);
  PARAMETER_VECTOR(log_shape);  // Empty for the multinomial.
  PARAMETER_MATRIX(effects);
  Type loss = 0;
  auto law = density::VECSCALE(density::UNSTRUCTURED_CORR(shares), vector<Type>(exp(log_sd)));
  for (int j = 0; j < effects.rows(); j++) loss += law(vector<Type>(effects.row(j)));
  matrix<Type> fixed = x * coef;
  for (int i = 0; i < y.rows(); i++) {
    vector<Type> odds(y.cols()), counts = y.row(i);
    odds(0) = 1;
    for (int k = 1; k < y.cols(); k++) odds(k) = exp(fixed(i, k - 1) + effects(group(i), k - 1));
    vector<Type> chances = odds / odds.sum();
    if (log_shape.size() == 0) {
      loss -= dmultinom(counts, chances, true);
      continue;
    }
    Type shape = exp(log_shape(0));
    loss -= lgamma(counts.sum() + 1) + lgamma(shape) - lgamma(counts.sum() + shape);
    for (int k = 0; k < y.cols(); k++) {
      Type own = shape * chances(k);
      loss -= lgamma(counts(k) + own) - lgamma(own) - lgamma(counts(k) + 1);
    }
  }
  return loss;
}
