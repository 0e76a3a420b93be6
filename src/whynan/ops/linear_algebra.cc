// Matrix products, factorisations and solvers.

#include "whynan/ops/families.h"

namespace whynan::op_family {

Rules linear_algebra() {
  constexpr std::string_view kSingular = "the matrix is singular, or nearly so, and {op} gave {value}{share}";
  constexpr std::string_view kRegularise =
      "add a small multiple of the identity to the matrix, and look for a zero or repeated row";
  constexpr Explanation kSingularNan = {"domain-error", kSingular, kRegularise};
  constexpr Explanation kSingularPole = {"pole", kSingular, kRegularise};
  constexpr std::string_view kLogdetFix =
      "add a small multiple of the identity to the matrix, or use slogdet if its sign may vary";
  constexpr std::string_view kSeparate =
      "add a little noise or a graded diagonal to the matrix, or use only the values and not the vectors";
  static constexpr auto kRules = std::to_array<OpRule>({
      {.names = "matmul mm bmm einsum",
       .traits = {kArithmetic | kContracts | kNeverMasks},
       .tensorflow = "mat_mul batch_mat_mul fused_mat_mul fused_batch_mat_mul",
       .jax = "dot_general dot_general_ext",
       .onnx = "MatMul MatMulNBits Gemm FusedGemm FusedMatMul"},
      {.names =
           "addmm baddbmm addbmm mv addmv addr dot vdot linear trilinear addmm_activation mkldnn_linear "
           "compute_linear_combination grouped_mm scaled_mm* scaled_grouped_mm* scaled_addmm int_mm "
           "mixed_dtypes_linear weight_int*pack_mm* dyn_quant_matmul_4bit sparse_addmm sspaddmm "
           "sparse_sparse_matmul cslt_sparse_mm sparse_semi_structured_addmm sparse_semi_structured_linear "
           "sparse_semi_structured_mm",
       .traits = {kArithmetic | kContracts}},
      {.names = "linalg_matrix_exp linalg_cross linalg_householder_product ormqr", .traits = {kArithmetic}},

      {.names = "linalg_det", .traits = {kUnderflows}, .tensorflow = "matrix_determinant", .onnx = "Det"},
      {.names = "logdet",
       .traits = {kHasPoles},
       .nan = {"log-of-negative", "the determinant is negative{share}", kLogdetFix},
       .pole = {"log-of-zero", "the determinant is 0{share}", kLogdetFix}},
      {.names = "linalg_slogdet",
       .traits = {kHasPoles},
       .tensorflow = "log_matrix_determinant",
       .nan = kSingularNan,
       .pole = kSingularPole},
      {.names = "linalg_inv inv matrix_inverse",
       .traits = {kFactorises},
       .torch = "linalg_inv_ex",
       .nan = kSingularNan,
       .pole = kSingularPole},
      {.names = "linalg_solve linalg_solve_triangular triangular_solve linalg_lu_solve linalg_ldl_solve "
                "cholesky_solve cholesky_solve_helper cholesky_inverse matrix_solve matrix_triangular_solve",
       .traits = {kFactorises},
       .torch = "linalg_solve_ex",
       .nan = kSingularNan,
       .pole = kSingularPole},
      {.names = "solve",
       .traits = {kFactorises},
       .jax = "custom_linear_solve",
       .nan = kSingularNan,
       .pole = kSingularPole},
      {.names = "linalg_cholesky cholesky",
       .traits = {kFactorises},
       .torch = "linalg_cholesky_ex",
       .nan = {"domain-error", "the matrix is not positive definite, or too nearly singular for its type",
               "add a larger multiple of the identity to the matrix, or compute in float64"}},
      // It raises the error of the factorisation that gave it its input.
      {.names = "linalg_check_errors", .traits = {kFactorises}},
      {.names = "linalg_eigh linalg_eig linalg_eigvals eigh eig self_adjoint_eig",
       .traits = {.checks_values = true, .picks_basis = true},
       .slope = {"repeated-eigenvalues",
                 "two eigenvalues are equal, and the derivative of {op} divides by their difference",
                 kSeparate}},
      {.names = "linalg_svd svd",
       .traits = {.checks_values = true, .picks_basis = true},
       .slope = {"repeated-eigenvalues",
                 "two singular values are equal, and the derivative of {op} divides by their difference",
                 kSeparate}},
      {.names = "linalg_qr qr geqrf",
       .slope =
           {"singular-gradient",
            "the columns of the matrix are not independent, and the derivative of QR divides by a 0 on the "
            "diagonal of R",
            "add a little noise to the matrix, or drop the dependent columns"}},
      {.names = "linalg_lstsq", .traits = {.checks_values = true}},
      {.names = "linalg_pinv", .traits = {.checks_values = true, .depends_on_type = true}},
      {.names = "linalg_lu linalg_lu_factor_ex linalg_ldl_factor_ex", .traits = {.picks_basis = true}},
      {.names = "linalg_polar linalg_matrix_sqrth"},
  });
  return kRules;
}

}  // namespace whynan::op_family
